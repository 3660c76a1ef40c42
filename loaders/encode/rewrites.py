"""Pieces of Jinja that rewrite `messages` and `tools` before a chat template reads them.

They run in transformers, vLLM and llama.cpp too, so they keep to the Jinja that all of those know. That has no way to
change or copy a dict.
"""

# The key is in two halves, since llama.cpp parses DeepSeek-R1's thoughts only if the template does not spell it.
START = r"""{#- stockpot: this prelude writes into the text whatever the template below has no place for. #}
{%- set prelude = namespace() %}
{%- set thought_key = 'reasoning_' + 'content' %}
{%- macro text_in(turn) %}
    {{- turn.content if turn.content is string else (turn.content or []) | map(attribute='text') | join('') }}
{%- endmacro %}"""

END = r"""
{#- stockpot: the model's own template follows. #}
"""


def tools_in_one_form(needs_description: bool) -> str:
    """Servers pass on only these three keys of a function, and llama.cpp fills in those that are missing."""
    return r"""
{%- if tools %}
    {%- set prelude.tools = [] %}
    {%- for tool in tools %}
        {%- set given = (tool.function or tool) if tool is mapping else {} %}
        {%- set parameters = given.parameters or given.input_schema or {} %}
        {%- if IS_DESCRIBED %}
            {%- set function = {'name': given.name, 'description': given.description or '', 'parameters': parameters} %}
        {%- else %}
            {%- set function = {'name': given.name, 'parameters': parameters} %}
        {%- endif %}
        {%- set prelude.tools = prelude.tools + [{'type': 'function', 'function': function} if given.name else tool] %}
    {%- endfor %}
    {%- set tools = prelude.tools %}
{%- endif %}""".replace("IS_DESCRIBED", "true" if needs_description else "given.description")


def for_each_turn(body: str, condition: str) -> str:
    """The body is one of those below, and may set `turn` anew. `prelude.turns` holds the turns before it."""
    return f"""
{{%- if {condition} %}}
    {{%- set prelude.turns = [] %}}
    {{%- for given in messages %}}
        {{%- set turn = given %}}{body}
        {{%- set prelude.turns = prelude.turns + [turn] %}}
    {{%- endfor %}}
    {{%- set messages = prelude.turns %}}
{{%- endif %}}"""


# DeepSeek's templates take them so.
ARGUMENTS_AS_TEXT = r"""
        {%- if turn.tool_calls %}
            {%- set prelude.calls = [] %}
            {%- for call in turn.tool_calls %}
                {%- set spelled = call.function.arguments %}
                {%- set spelled = spelled if spelled is string else spelled | tojson %}
                {%- set function = {'name': call.function.name, 'arguments': spelled} %}
                {%- set prelude.calls = prelude.calls + [{'id': call.id, 'type': 'function', 'function': function}] %}
            {%- endfor %}
            {%- set turn = {'role': turn.role, 'content': text_in(turn), 'tool_calls': prelude.calls,
                thought_key: turn[thought_key]} %}
        {%- endif %}"""

CALLS_IN_TEXT = r"""
        {%- if turn.tool_calls %}
            {%- set prelude.text = text_in(turn) %}
            {%- for call in turn.tool_calls %}
                {%- set function = call.function or call %}
                {%- set spelled = function.arguments or {} %}
                {%- set spelled = spelled if spelled is string and spelled.startswith('{') else spelled | tojson %}
                {%- set spelled = '{"name": ' + function.name | tojson + ', "arguments": ' + spelled + '}' %}
                {%- set before = prelude.text + '\n' if prelude.text else '' %}
                {%- set prelude.text = before + '<tool_call>\n' + spelled + '\n</tool_call>' %}
            {%- endfor %}
            {%- set turn = {'role': turn.role, 'content': prelude.text, thought_key: turn[thought_key]} %}
        {%- endif %}"""

# Neighbours are joined, since many templates want the user and the assistant to alternate.
RESULTS_IN_USER_TURNS = r"""
        {%- if turn.role == 'tool' %}
            {%- set turn = {'role': 'user', 'content': '<tool_response>\n' + text_in(turn) + '\n</tool_response>'} %}
        {%- endif %}
        {%- if turn.role == 'user' and not loop.first and messages[loop.index0 - 1].role == 'tool' %}
            {%- set turn = {'role': 'user', 'content': prelude.turns[-1].content + '\n' + text_in(turn)} %}
            {%- set prelude.turns = prelude.turns[:-1] %}
        {%- endif %}"""

THOUGHTS_IN_TEXT = r"""
        {%- if turn.role == 'assistant' and turn[thought_key] %}
            {%- set text = '<think>\n' + (turn[thought_key] | string).strip('\n') + '\n</think>\n\n' %}
            {%- if turn.tool_calls %}
                {%- set turn = {'role': 'assistant', 'content': text + text_in(turn), 'tool_calls': turn.tool_calls} %}
            {%- else %}
                {%- set turn = {'role': 'assistant', 'content': text + text_in(turn)} %}
            {%- endif %}
        {%- endif %}"""


def thoughts_under(key: str, takes_them_out_of_text: bool) -> str:
    """For a template that has another key for a thought, or would put an empty one before a thought in the text."""
    out_of_text = r"""
            {%- set parts = text.split('</think>') %}
            {%- set opens = text.lstrip().startswith('<think>') %}
            {%- set has_one = parts | length == 2 and text.split('<think>') | length == (2 if opens else 1) %}
            {%- if has_one and (opens or '\n</think>' in text or '</think>\n' in text) %}
                {%- set thought = parts[0].lstrip().replace('<think>', '').strip('\n') %}
                {%- set text = parts[1].lstrip('\n') %}
            {%- endif %}"""
    body = r"""
        {%- if turn.role == 'assistant' %}
            {%- set text = text_in(turn) %}
            {%- set thought = turn[thought_key] %}OUT_OF_TEXT
            {%- if thought is string and turn.tool_calls %}
                {%- set turn = {'role': 'assistant', 'content': text, 'KEY': thought, 'tool_calls': turn.tool_calls} %}
            {%- elif thought is string %}
                {%- set turn = {'role': 'assistant', 'content': text, 'KEY': thought} %}
            {%- endif %}
        {%- endif %}"""
    return body.replace("KEY", key).replace("OUT_OF_TEXT", out_of_text if takes_them_out_of_text else "")


HAS_THOUGHTS = "messages | selectattr(thought_key) | list"
HAS_CALLS = "messages | selectattr('tool_calls') | list"
HAS_RESULTS = "messages | selectattr('role', 'equalto', 'tool') | list"

# What the conditions for rare uses of tools ask about
TOOL_USE = f"""
{{%- set prelude.calling = {HAS_CALLS} %}}
{{%- set prelude.results = {HAS_RESULTS} %}}
{{%- for turn in messages if prelude.calling %}}
    {{%- if turn.tool_calls and turn.tool_calls | length > 1 %}}
        {{%- set prelude.has_several_calls = true %}}
    {{%- elif turn.role == 'user' and not loop.first and messages[loop.index0 - 1].role == 'tool' %}}
        {{%- set prelude.has_user_after_result = true %}}
    {{%- endif %}}
{{%- endfor %}}"""

TOOLS_IN_SYSTEM = r"""
{%- if tools %}
    {%- set prelude.text = '<tools>\n' + tools | tojson + '\n</tools>' %}
    {%- if messages and messages[0].role == 'system' %}
        {%- set prelude.text = text_in(messages[0]) + '\n\n' + prelude.text %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set messages = [{'role': 'system', 'content': prelude.text}] + messages %}
    {%- set tools = none %}
{%- endif %}"""

SYSTEM_IN_USER_TURN = r"""
{%- if messages and messages[0].role == 'system' %}
    {%- set prelude.text = text_in(messages[0]) %}
    {%- set messages = messages[1:] %}
    {%- if messages and messages[0].role == 'user' %}
        {%- set prelude.gap = '\n\n' if prelude.text and messages[0].content else '' %}
        {%- set prelude.text = prelude.text + prelude.gap + text_in(messages[0]) %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set messages = [{'role': 'user', 'content': prelude.text}] + messages %}
{%- endif %}"""
