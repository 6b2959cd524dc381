"""Makes the LaTeX that anydoc writes for an equation shorter and plainer."""

import regex

_UPRIGHT_SIGN = regex.compile(r"\\mathrm\{([^\w{}\s]|\\[a-z]+)\}")
_FRACTION = regex.compile(
    r"\\frac(?P<over>(?&braced))(?P<under>(?&braced))(?(DEFINE)(?P<braced>\{(?:[^{}]++|(?&braced))*\}))"
)
_ONE_TERM = regex.compile(r"[\d.]+|\w|\\[A-Za-z]+")
_LOOSE_SIGNS = "=<>+-,;"  # they bind less tightly than a division
_MAX_NESTING = 20


def plain(latex: str) -> str:
    return " ".join(_with_slashes(_UPRIGHT_SIGN.sub(r" \1 ", latex), _MAX_NESTING).split())


def _with_slashes(latex: str, spare_depth: int) -> str:
    r"""Writes `\frac{1}{a+b}` as `1/(a+b)`, in brackets if it is a factor or has a power."""

    def term(braced: str) -> str:
        inner = _with_slashes(braced[1:-1], spare_depth - 1).strip()
        return inner if _ONE_TERM.fullmatch(inner) else f"({inner})"

    def quotient(match: "regex.Match[str]") -> str:
        text = f"{term(match['over'])}/{term(match['under'])}"
        before = latex[: match.start()].rstrip()[-1:]
        after = latex[match.end() :].lstrip()[:1]
        return text if before in _LOOSE_SIGNS and after in _LOOSE_SIGNS else f"({text})"

    return str(_FRACTION.sub(quotient, latex)) if spare_depth else latex
