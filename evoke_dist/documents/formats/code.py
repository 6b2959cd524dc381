"""Finds the definitions in source code, with tree-sitter."""

import importlib
import re
import time
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from evoke_dist.documents.outline import Section

if TYPE_CHECKING:
    from tree_sitter import Language, Node, Tree

# For each suffix, a grammar's package and the function that returns the grammar.
GRAMMARS = {
    suffix: (f"tree_sitter_{package}", function)
    for package, function, suffixes in (
        ("python", "language", ".py .pyi .pyw"),
        ("javascript", "language", ".js .jsx .mjs .cjs"),
        ("typescript", "language_typescript", ".ts .mts .cts"),
        ("typescript", "language_tsx", ".tsx"),
        ("go", "language", ".go"),
        ("rust", "language", ".rs"),
        ("java", "language", ".java"),
        ("c", "language", ".c"),
        ("cpp", "language", ".h .cc .cpp .cxx .hh .hpp .hxx .cu .cuh"),
        ("c_sharp", "language", ".cs"),
    )
    for suffix in suffixes.split()
}

# The types of the nodes, in all the grammars together.
_WHOLE = {
    *("function_definition", "function_declaration", "generator_function_declaration", "function_item"),
    *("method_definition", "method_declaration", "constructor_declaration", "macro_definition"),
    *("preproc_function_def", "type_alias_declaration", "type_definition", "type_spec", "struct_item", "enum_item"),
}
_CLASSES = {
    *("class_definition", "class_declaration", "abstract_class_declaration", "interface_declaration", "class"),
    *("enum_declaration", "record_declaration", "struct_declaration", "class_specifier", "struct_specifier"),
    *("enum_specifier", "union_specifier", "namespace_definition", "namespace_declaration", "internal_module"),
    *("impl_item", "trait_item", "mod_item"),
}
_WRAPPERS = {  # their last child is the definition
    *("decorated_definition", "export_statement", "template_declaration", "type_declaration", "lexical_declaration"),
    *("variable_declaration", "expression_statement"),
}
_BINDINGS = {"variable_declarator", "assignment_expression", "pair", "field_definition", "public_field_definition"}
_FUNCTION_VALUES = {"arrow_function", "function_expression", "generator_function"}
_PREAMBLES = {"comment", "line_comment", "block_comment", "documentation_comment", "attribute_item", "decorator"}

_NOT_ASCII = re.compile(r"[^\x01-\x7f]")
_NEXT_LINE = re.compile(r"[ \t\r]*+\n?[ \t]*+")
_INDENT = re.compile(r"\n(?:[ \t\r\f]|\\\r?\n)*+")
_MAX_PYTHON_INDENTS = 300  # its grammar overflows a buffer, and crashes the process, at a few hundred nested blocks
_MAX_PARSED_CHARACTERS = 4 << 20  # a syntax tree takes fifty times the memory of its text
_MAX_UNDIVIDED_CHARACTERS = 2500  # the definitions inside a longer function get sections too
_MAX_DEPTH = 16
_MAX_NAME_CHARACTERS = 120


def sections(text: str, suffix: str) -> list[Section]:
    if GRAMMARS[suffix] == GRAMMARS[".py"] and len({each[0] for each in _INDENT.finditer(text)}) > _MAX_PYTHON_INDENTS:
        return []
    found, enclosing = list[Section](), list[Section]()
    preamble_start = preamble_end = taken_until = 0
    tree = _parse(text, suffix)
    waiting = tree.root_node.named_children[::-1]
    while waiting:
        node = waiting.pop()
        start, end = node.start_byte, node.end_byte
        follows_preamble = preamble_start < preamble_end and _follows(text, preamble_end, start)
        if node.type in _PREAMBLES:
            if follows_preamble or _begins_line(text, start):
                preamble_start, preamble_end = preamble_start if follows_preamble else start, end
            continue
        if not (definition := _definition(node)):
            waiting += node.named_children[::-1]
            continue
        name, body, is_class = definition
        while enclosing and enclosing[-1].end <= start:
            taken_until = max(taken_until, enclosing.pop().end)
        title = " ".join(text[name.start_byte : name.end_byte][:_MAX_NAME_CHARACTERS].split())
        own = Section(start, _signature_end(text, start, body), end, title, whole=not is_class)
        if follows_preamble and preamble_start >= taken_until:
            # The header must be the signature alone, so the comments get an outer section that has no header.
            found.append(Section(preamble_start, preamble_start, end, title, own.whole))
            own = Section(start, own.header_end, end, whole=own.whole)
        found.append(own)
        enclosing.append(own)
        taken_until = max(taken_until, own.header_end)
        if body and len(enclosing) < _MAX_DEPTH and (is_class or end - start > _MAX_UNDIVIDED_CHARACTERS):
            waiting += [body, *_comments_before(body)]
    return list(_with_plain_classes_whole(found))


def _definition(node: "Node") -> "tuple[Node, Node | None, bool] | None":
    """If the node defines something: its name, its body, and whether it is a class or the like."""
    while node.type in _WRAPPERS and node.named_child_count:
        if node.type.endswith("_declaration") and node.type != "template_declaration" and node.named_child_count > 1:
            return None  # it declares several things
        node = node.named_children[-1]
    if node.type in _BINDINGS:
        value, name = _field(node, "value", "right"), _field(node, "name", "left", "key", "property")
        return (name, _field(value, "body"), False) if name and value and value.type in _FUNCTION_VALUES else None
    body, is_class = _field(node, "body"), node.type in _CLASSES
    if not (body if is_class else node.type in _WHOLE) or not (name := _field(node, "name", "declarator", "type")):
        return None
    while name.type.endswith("declarator") and name.named_child_count:  # C wraps a name in its type
        name = _field(name, "declarator") or name.named_children[0]
    return name, body, is_class


def _field(node: "Node", *names: str) -> "Node | None":
    return next(filter(None, map(node.child_by_field_name, names)), None)


def _signature_end(text: str, start: int, body: "Node | None") -> int:
    if body is None:
        return start
    if text.startswith("{", body.start_byte):
        return body.start_byte + 1
    end = min(node.start_byte for node in (body, *_comments_before(body)))
    return start + len(text[start:end].rstrip())


def _comments_before(body: "Node") -> Iterator["Node"]:
    """Python's grammar puts a body's first comments before it. The last one comes first."""
    siblings = body.parent.children if body.parent else []
    for node in reversed([each for each in siblings if each.end_byte <= body.start_byte and each != body]):
        if node.type != "comment":
            return
        yield node


def _with_plain_classes_whole(found: list[Section]) -> Iterator[Section]:
    """A class without methods, such as a struct or an enum, is one piece."""
    for at, section in enumerate(found):
        inner = next((each for each in found[at + 1 : at + 3] if each.title), None)
        is_plain = inner is None or inner.start >= section.end
        yield Section(section.start, section.header_end, section.end, section.title, section.whole or is_plain)


def _follows(text: str, previous_end: int, start: int) -> bool:
    """Whether nothing but one line break lies between the two. Some grammars count that break as part of a comment."""
    gap_start = previous_end - (text[previous_end - 1] == "\n")
    return 0 <= start - gap_start <= 200 and bool(_NEXT_LINE.fullmatch(text, gap_start, start))


def _begins_line(text: str, at: int) -> bool:
    return not text[max(at - 200, 0) : at].rpartition("\n")[2].strip()


def _parse(text: str, suffix: str) -> "Tree":
    """Recovery from syntax errors can take quadratic time, so the input ends early once parsing has been too slow."""
    from tree_sitter import Parser

    # With one byte for each character, the tree's offsets are the text's.
    source = _NOT_ASCII.sub("x", text[:_MAX_PARSED_CHARACTERS].replace("\ufeff", " ")).encode()
    deadline = time.thread_time() + 1 + len(source) / 200_000
    return Parser(_language(*GRAMMARS[suffix])).parse(
        lambda at, _: source[at : at + 1024] if time.thread_time() < deadline else b""
    )


@cache
def _language(package: str, function: str) -> "Language":
    from tree_sitter import Language  # imported late, so that commands start faster

    return Language(getattr(importlib.import_module(package), function)())
