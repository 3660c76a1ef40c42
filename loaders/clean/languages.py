"""Tells a document's languages, passage by passage: a page may be only half translated."""

import re
from collections import Counter
from collections.abc import Collection

from loaders.read.documents import INSTALL_REMEDY
from runtime.console import UserError, needs

_LEAST_SHARE = 0.65
_PASSAGE = re.compile(r"(?s).{1,200}[^\n]{0,200}")
_MOST_PASSAGES = 24


class LanguageFilter:
    def __init__(self, wanted: Collection[str]) -> None:
        with needs("--language", INSTALL_REMEDY):
            from py3langid.langid import MODEL_FILE, LanguageIdentifier
        self._identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
        self._wanted = wanted
        if unknown := [code for code in wanted if code not in self._identifier.labels]:
            raise UserError(f"--language={unknown[0]} is unknown: give ISO 639 codes, such as en, de, hi or zh.")

    def __call__(self, text: str) -> str:
        """The commonest other language, unless the wanted ones have enough of the text."""
        passages = _PASSAGE.findall(text)
        weights: Counter[str] = Counter()
        for passage in passages[:: 1 + len(passages) // _MOST_PASSAGES]:
            language, probability = self._identifier.classify(passage)
            if probability > 0.5 and language != "zxx":  # Commands and tables are in no language.
                weights[language] += len(passage.encode(errors="replace"))
        if not weights:
            weights[self._identifier.classify(text[:4096])[0]] = 1
        n_wanted = sum(weights.pop(code, 0) for code in self._wanted)
        return "" if n_wanted >= _LEAST_SHARE * (n_wanted + weights.total()) else weights.most_common(1)[0][0]
