"""Renders public chat templates with Jinja2 and with warmlane-prompt, and fails on any difference.

It also fails if skipping a long chat's known history changes the chat's block hashes.

Usage: templates.py RENDER PACKAGES [WORD]

RENDER is the crate's `render` example. PACKAGES is a folder of wheels and source archives, whose
`.jinja` files are the templates. With WORD, only those that have it in their name are tried.
"""

import json
import re
import subprocess
import sys
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Json = dict[str, Any]

FIXTURES = Path(__file__).parents[2] / "crates/prompt/tests/fixtures"
# Fewer would mean that a package has moved its templates.
MIN_TEMPLATES = 100
SKIPPING = "templates under which a known history is skipped"
# The engines act on these fields after the template has run.
NOT_FOR_TEMPLATES = {"continue_final_message", "truncate_prompt_tokens"}
# What vLLM gives a template, beside the `chat_template_kwargs` of the request.
VARIABLES = {"messages", "tools", "documents", "add_generation_prompt"}
VARIABLES |= {"bos_token", "eos_token", "pad_token", "enable_thinking", "reasoning_effort"}

AWKWARD_SCHEMAS: dict[str, Json] = {
    "untyped": {},
    "list": {"type": "array", "description": "Has no items.\nNone at all.\n"},
    "items": {"type": "array", "items": {"type": ["string", "null"], "enum": ["a", None, 1e-7]}},
    "union": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "choice": {"oneOf": [{"type": "integer", "description": "N"}, {"const": "a"}], "default": 1},
    "reference": {"$ref": "#/$defs/a", "description": None},
    "type": {"type": "object", "properties": {"items": {"type": "boolean"}, "keys": {}}},
    "map": {"type": "object", "additionalProperties": {"type": "number"}, "nullable": True},
}


class Generation(Extension):
    """The `generation` block of transformers, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("body_of"), [], [], body).set_lineno(line)

    def body_of(self, caller: Any) -> Any:
        return caller()


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def plain_jinja() -> jinja2.Environment:
    """The environment in which the engines try a template when they start."""
    return ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )


def as_transformers() -> jinja2.Environment:
    environment = plain_jinja()
    environment.add_extension(Generation)
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment


def packaged(folder: Path) -> Iterator[tuple[str, bytes]]:
    for wheel in sorted(folder.glob("*.whl")):
        with zipfile.ZipFile(wheel) as files:
            yield from ((n, files.read(n)) for n in files.namelist() if n.endswith(".jinja"))
    for source in sorted(folder.glob("*.tar.gz")):
        with tarfile.open(source) as archive:
            for member in archive:
                if member.name.endswith(".jinja") and (file := archive.extractfile(member)):
                    yield member.name, file.read()


def templates(folder: Path) -> dict[str, str]:
    """Each distinct template's text, with its name. The time of day is taken out of its dates."""
    found = {re.sub("%[HIMS]", "00", text.decode()): name for name, text in packaged(folder)}
    return {text: Path(name).name for text, name in found.items()}


def conversations() -> dict[str, Json]:
    """The crate's invented chats, an agent's run with reasoning, and awkward schemas."""
    lines = (FIXTURES / "conversations.jsonl").read_text().split("\n")
    chats = {case["name"]: case["request"] for case in map(json.loads, filter(None, lines))}
    run: list[Json] = [{"role": "system", "content": "Act.\n"}, {"role": "user", "content": "Go."}]
    for step in range(3):
        function = {"name": "find", "arguments": json.dumps({"tags": ["a\n"], "limit": step})}
        call = {"id": f"call0000{step}", "type": "function", "function": function}
        thought = f"\nStep {step}.\n"
        run.append({"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
        run.append({"role": "tool", "tool_call_id": call["id"], "content": "a\n\n b\n"})
    tools = chats["tools_with_system"]["tools"]
    for effort in ["none", "high"]:
        chats[f"agent_{effort}"] = {"messages": run, "tools": tools, "reasoning_effort": effort}
    for name, schema in AWKWARD_SCHEMAS.items():
        parameters = {"type": "object", "properties": {name: schema}, "required": [name]}
        tool = {"name": "find", "description": "One.\n\nTwo.\n", "parameters": parameters}
        chats[f"schema_{name}"] = {
            "messages": run,
            "tools": [{"type": "function", "function": tool}],
        }
    return {name: chat for name, chat in chats.items() if not NOT_FOR_TEMPLATES & chat.keys()}


def long_chats(tools: Json) -> Iterator[Json]:
    """The turns of a long plain chat, and then those of an agent whose user interrupts it."""

    def text(step: int) -> str:
        # Prompts are cut only at the special tokens of the crate's built-in tokenizer.
        return f"Step {step}.<|im_end|>{' the' * 250}"

    def plain(step: int) -> list[Json]:
        return [{"role": role, "content": text(step)} for role in ["assistant", "user"]]

    def agent(step: int) -> list[Json]:
        function = {"name": "find", "arguments": json.dumps({"limit": step})}
        calls = [
            {"id": f"call{n}{step:04}", "type": "function", "function": function} for n in "01"
        ]
        asked = {"role": "assistant", "reasoning_content": text(step), "tool_calls": calls}
        answers = [{"role": "tool", "tool_call_id": c["id"], "content": text(step)} for c in calls]
        return [asked, *answers] if step % 5 else plain(step)

    for exchange, others in [(plain, {}), (agent, {"tools": tools})]:
        messages: list[Json] = [{"role": "user", "content": "Go."}]
        if others:
            messages.insert(0, {"role": "system", "content": "Act."})
        for step in range(28):
            messages += exchange(step)
            if step in {12, 13, 14, 15, 23, 24, 27}:
                yield {"messages": list(messages), **others}


class Crate:
    """The `render` example, which answers each line with a line."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def render(self, request: Json, **options: str | bool) -> Json:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps({"request": request, **options}).encode() + b"\n")
        self.process.stdin.flush()
        return dict(json.loads(self.process.stdout.readline()))

    def use(self, template: str) -> None:
        self.render({}, template=template)


def contexts(crate: Crate, template: str, chats: dict[str, Json]) -> dict[str, Json]:
    """The variables that `template` gets for each chat, by vLLM's rules.

    Those rules depend on the template's text, so it stays in the one that prints the variables.
    """
    names = VARIABLES.union(*(chat.get("chat_template_kwargs", {}) for chat in chats.values()))
    printed = "".join(
        f'{{% if {name} is defined %}}"{name}": {{{{ {name} | tojson }}}},{{% endif %}}'
        for name in sorted(names)
    )
    crate.use(f"{{% if false %}}{template}{{% endif %}}{printed}")
    answers = {name: crate.render(chat) for name, chat in chats.items()}
    return {
        name: json.loads("{" + answer["text"].rstrip(",") + "}")
        for name, answer in answers.items()
        if "text" in answer
    }


def difference(ours: Json, expected: str | Exception) -> str | None:
    if isinstance(expected, Exception):
        return f"only Jinja2 fails: {expected!r:.200}" if "text" in ours else None
    if "text" not in ours:
        return f"only the crate fails: {ours['error']}"
    if ours["text"] == expected:
        return None
    pairs = enumerate(zip_longest(ours["text"], expected))
    start = max(0, next(place for place, (a, b) in pairs if a != b) - 30)
    return f"{ours['text'][start : start + 90]!r}, not {expected[start : start + 90]!r}"


def rendered(template: jinja2.Template, context: Json) -> str | Exception:
    try:
        return template.render(context)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
        return error


def placement_difference(crate: Crate, template: str) -> str | None:
    """Checks that a later system message of /v1/messages is moved only if vLLM would move it."""
    turns = [("system", "a"), ("user", "b"), ("system", "c"), ("user", "d")]
    sent = [{"role": role, "content": text} for role, text in turns]
    try:
        plain_jinja().from_string(template).render(messages=sent, add_generation_prompt=False)
        expected = sent
    except jinja2.TemplateError:
        expected = [{"role": "system", "content": "ac"}, sent[1], sent[3]]
    except TypeError:
        # vLLM itself does not start with such a template.
        return None
    ours = crate.render({"messages": sent}, path="/v1/messages")
    if ours.get("text") == crate.render({"messages": expected}).get("text"):
        return None
    return f"vLLM would render it as {len(expected)} messages"


def compare(crate: Crate, name: str, text: str, chats: dict[str, Json]) -> Counter[str]:
    try:
        template = as_transformers().from_string(text)
    except jinja2.TemplateError as error:
        print(f"      {name} does not compile in Jinja2: {error}")
        return Counter(["templates that Jinja2 cannot compile"])
    variables = contexts(crate, text, chats)
    crate.use(text)
    counts = Counter(["templates"])
    differences = {"a later system message": placement_difference(crate, text)}
    for title, chat in chats.items():
        if title not in variables:
            differences[title] = f"its variables are unknown: {crate.render(chat).get('error')}"
            continue
        expected = rendered(template, variables[title])
        differences[title] = difference(crate.render(chat), expected)
        if not differences[title]:
            counts["equal" if isinstance(expected, str) else "refused by both"] += 1
    turns = long_chats(chats["tools_with_system"]["tools"])
    views = [crate.render(turn, view=True)["view"] for turn in turns]
    if not all(view["is_right"] for view in views):
        differences["a long chat"] = "its cached view is not that of its text"
    counts[SKIPPING] = any(view["skipped"] for view in views)
    found = [f"{title}: {what}" for title, what in differences.items() if what]
    if found:
        print(f"MISS  {name}, {len(found)} times. First in {found[0]}")
    counts["different"] = len(found)
    return counts


def main(render: str, packages: str, word: str = "") -> None:
    found, chats = templates(Path(packages)), conversations()
    if len(found) < MIN_TEMPLATES:
        sys.exit(f"CANNOT RUN: {packages} holds only {len(found)} templates")
    counts: Counter[str] = Counter()
    with subprocess.Popen([render], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for text, name in found.items():
            if word in name:
                counts.update(compare(Crate(process), name, text, chats))
    print(f"{len(chats)} conversations;", ", ".join(f"{n} {what}" for what, n in counts.items()))
    if counts["different"] or not counts["equal"]:
        sys.exit("the crate does not render as Jinja2 does")
    if not word and not counts[SKIPPING]:
        sys.exit("no history was skipped, so that was not checked")


if __name__ == "__main__":
    main(*sys.argv[1:])
