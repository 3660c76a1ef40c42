"""Rewrites a SentencePiece model as a tokenizer.json, which checkpoints carry and transformers reads."""

import re
from pathlib import Path
from typing import Any

import core
from runtime.console import needs
from runtime.tokenizer import tokenizers_library

# Kinds of piece
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
# Kinds of model
_UNIGRAM = 1
_BPE = 2
_SPACE = "▁"


def convert_sentencepiece(path: Path) -> core.Tokenizer:
    with needs("a SentencePiece model", "install the sentencepiece extra (pip install sentencepiece protobuf)"):
        from google.protobuf.message import DecodeError
        from sentencepiece import sentencepiece_model_pb2
    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = None
    if not proto or not proto.pieces:
        raise core.UserError(f"{path} is neither a tokenizer.json nor a SentencePiece model: check --tokenizer.")
    trainer = proto.trainer_spec
    rules = proto.normalizer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise core.UserError(f"{path} is a SentencePiece model of a rare kind: only plain BPE and unigram are read.")

    tokenizers = tokenizers_library()
    converted = tokenizers.Tokenizer(_subword_model(proto, tokenizers.models))
    change = tokenizers.normalizers
    undo = tokenizers.decoders
    pattern = tokenizers.Regex
    steps: list[Any] = [change.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [change.Replace(pattern(" {2,}"), " "), change.Replace(pattern(rf"\A | \z|[ {_SPACE}]+\z"), "")]
    steps.append(change.Replace(" ", _SPACE))
    decode_steps = [undo.Replace(_SPACE, " "), undo.ByteFallback(), undo.Fuse()]
    if rules.add_dummy_prefix:
        steps.append(change.Prepend(_SPACE))
        decode_steps.append(undo.Strip(" ", left=1))
    converted.normalizer = change.Sequence(steps)
    converted.pre_tokenizer = _splitter(proto, tokenizers)
    converted.decoder = undo.Sequence(decode_steps)
    converted.add_special_tokens([p.piece for p in proto.pieces if p.type in (_UNKNOWN, _CONTROL)])
    bos, eos, pad = (number if number >= 0 else None for number in (trainer.bos_id, trainer.eos_id, trainer.pad_id))
    return core.Tokenizer(converted.to_str(), bos_id=bos, eos_id=eos, pad_id=pad)


def _splitter(proto: Any, tokenizers: Any) -> Any:
    """Keeps user-defined pieces whole. Splits text that spells a control piece, where a low score is not enough."""
    rules = {"isolated": [re.escape(p.piece) for p in proto.pieces if p.type == _USER_DEFINED]}
    if proto.trainer_spec.model_type == _UNIGRAM:  # it prefers any piece to an unknown character
        known = {p.piece for p in proto.pieces}
        risky = [p.piece for p in proto.pieces if p.type not in (_NORMAL, _USER_DEFINED) and set(p.piece) - known]
        rules["merged_with_previous"] = [f"{re.escape(piece[:-1])}(?={re.escape(piece[-1])})" for piece in risky]
    patterns = {
        behaviour: "|".join(sorted(parts, key=len, reverse=True)) for behaviour, parts in rules.items() if parts
    }
    splits = [
        tokenizers.pre_tokenizers.Split(tokenizers.Regex(text), behaviour) for behaviour, text in patterns.items()
    ]
    return tokenizers.pre_tokenizers.Sequence(splits) if splits else None


def _subword_model(proto: Any, models: Any) -> Any:
    pieces = proto.pieces
    trainer = proto.trainer_spec
    if trainer.model_type == _UNIGRAM:  # a low score keeps text from matching control and byte pieces
        lowest = min(piece.score for piece in pieces)
        scored = [(p.piece, p.score if p.type in (_NORMAL, _USER_DEFINED) else 20 * lowest) for p in pieces]
        return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    # SentencePiece joins whichever two neighbours make the piece with the best score.
    scores = {piece.piece: piece.score for piece in pieces if piece.type == _NORMAL}
    best_first = sorted(scores, key=lambda word: -scores[word])
    splits = ((word[:cut], word[cut:]) for word in best_first for cut in range(len(word), 0, -1))
    return models.BPE(
        {piece.piece: number for number, piece in enumerate(pieces)},
        [(left, right) for left, right in splits if left in scores and right in scores],
        unk_token=pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=any(piece.type == _USER_DEFINED for piece in pieces),
    )
