"""Finds the grids that a page's horizontal and vertical lines make."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from pypdfium2 import PdfMatrix, raw

from evoke_dist.documents.formats.pdf.page import Box

_NEAR_POINTS = 3.0  # lines that are nearer than this are one line
_MAX_SEGMENTS = 30_000  # more than this make a drawing
_MAX_RULES = 400
_MAX_NESTING = 4


class Rule(NamedTuple):
    place: float  # its height if it is horizontal, else its distance from the left
    start: float
    end: float

    def covers(self, point: float) -> bool:
        return self.start - _NEAR_POINTS <= point <= self.end + _NEAR_POINTS


@dataclass(slots=True)
class Grid:
    horizontals: list[Rule]
    verticals: list[Rule]

    def column_edges(self) -> list[float]:
        return _edges(self.verticals, self.horizontals)

    def row_edges(self) -> list[float]:
        return _edges(self.horizontals, self.verticals)


def divides(rules: Sequence[Rule], place: float, point: float) -> bool:
    return any(abs(rule.place - place) <= _NEAR_POINTS and rule.start < point < rule.end for rule in rules)


def read_grids(page: Any, quarter_turns: int) -> list[Grid]:
    horizontals = list[Rule]()
    verticals = list[Rule]()
    for box in _strokes(page):
        left, bottom, right, top = box.upright(quarter_turns)
        if top - bottom < _NEAR_POINTS < right - left:
            horizontals.append(Rule((bottom + top) / 2, left, right))
        elif right - left < _NEAR_POINTS < top - bottom:
            verticals.append(Rule((left + right) / 2, bottom, top))
    horizontals = _joined(horizontals)
    verticals = _joined(verticals)
    return _grids(horizontals, verticals) if max(len(horizontals), len(verticals)) <= _MAX_RULES else []


def _strokes(page: Any) -> list[Box]:
    """The boxes around each stroked segment, and around each filled shape."""
    found = list[Box]()
    segments = 0
    objects = [raw.FPDFPage_GetObject(page, at) for at in range(raw.FPDFPage_CountObjects(page))]
    for path, matrix in _paths(objects, PdfMatrix(), 0):
        segments += raw.FPDFPath_CountSegments(path)
        if segments > _MAX_SEGMENTS:
            return []
        is_stroked = ctypes.c_int()
        raw.FPDFPath_GetDrawMode(path, ctypes.c_int(), is_stroked)
        for points in _outlines(path, matrix):
            found += map(_around, pairwise(points)) if is_stroked else [_around(points)]
    return found


def _paths(objects: Sequence[Any], outer: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    for each in objects:
        kind = raw.FPDFPageObj_GetType(each)
        if kind not in (raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_FORM):
            continue
        own = raw.FS_MATRIX()
        raw.FPDFPageObj_GetMatrix(each, own)
        matrix = PdfMatrix.from_raw(own).multiply(outer)
        if kind == raw.FPDF_PAGEOBJ_PATH:
            yield each, matrix
        elif depth < _MAX_NESTING:
            inner = [raw.FPDFFormObj_GetObject(each, at) for at in range(raw.FPDFFormObj_CountObjects(each))]
            yield from _paths(inner, matrix, depth + 1)


def _outlines(path: Any, matrix: Any) -> list[list[tuple[float, float]]]:
    outlines = list[list[tuple[float, float]]]()
    x = ctypes.c_float()
    y = ctypes.c_float()
    for at in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, at)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        if not outlines or raw.FPDFPathSegment_GetType(segment) == raw.FPDF_SEGMENT_MOVETO:
            outlines.append([])
        outlines[-1].append(matrix.on_point(x.value, y.value))
    return outlines


def _around(points: Sequence[tuple[float, float]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return Box(min(xs), min(ys), max(xs), max(ys))


def _joined(pieces: Sequence[Rule]) -> list[Rule]:
    """A table's lines are often drawn cell by cell."""
    aligned = list[Rule]()
    for piece in sorted(pieces):
        is_near = aligned and piece.place - aligned[-1].place <= _NEAR_POINTS
        aligned.append(piece._replace(place=aligned[-1].place) if is_near else piece)
    rules = list[Rule]()
    for piece in sorted(aligned):
        if rules and rules[-1].place == piece.place and rules[-1].covers(piece.start):
            rules[-1] = rules[-1]._replace(end=max(rules[-1].end, piece.end))
        else:
            rules.append(piece)
    return rules


def _grids(horizontals: Sequence[Rule], verticals: Sequence[Rule]) -> list[Grid]:
    """Lines that cross or touch are of one grid."""
    grids = list[Grid]()
    for vertical in verticals:
        crossed = {each for each in horizontals if each.covers(vertical.place) and vertical.covers(each.place)}
        touched = [grid for grid in grids if not crossed.isdisjoint(grid.horizontals)]
        grids = [grid for grid in grids if crossed.isdisjoint(grid.horizontals)]
        if crossed:
            crossed.update(*(grid.horizontals for grid in touched))
            grids.append(Grid(sorted(crossed), [vertical, *(each for grid in touched for each in grid.verticals)]))
    return grids


def _edges(rules: Sequence[Rule], across: Sequence[Rule]) -> list[float]:
    """In ascending order. Where a table has no frame, it ends with the lines that run across."""
    edges = sorted({rule.place for rule in rules})
    first = min(rule.start for rule in across)
    last = max(rule.end for rule in across)
    if first < edges[0] - 2 * _NEAR_POINTS:
        edges.insert(0, first)
    if last > edges[-1] + 2 * _NEAR_POINTS:
        edges.append(last)
    return edges
