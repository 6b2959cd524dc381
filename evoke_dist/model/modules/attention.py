"""Paged attention for one of transformers' layers. It applies the layer's RoPE, window, chunks, scale and sinks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from evoke_dist.model.decoder import Step, View
from evoke_dist.model.modules.probe import LayerAttention
from evoke_dist.model.parallel import Rank
from evoke_kernels import Kernels, PageTable


@dataclass(frozen=True)
class Place:
    """Where a layer's KV is."""

    pool: int
    table: int  # its index in a step's lists of page tables


class PagedAttention:
    def __init__(self, layer: LayerAttention, place: Place, turns: Tensor, kernels: Kernels, rank: Rank) -> None:
        self.place = place
        self._layer = layer
        self._turns = turns
        self._kernels = kernels
        self._rank = rank
        self._is_split = layer.pages.is_split(rank.size)
        is_ordered = layer.order == tuple(sorted(layer.order))
        self._order = None if is_ordered else torch.tensor(layer.order, device=kernels.device)

    def __call__(
        self, pool: Tensor, step: Step, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """From each [new, heads, channels], to [new, heads, a value's channels]. `sinks` is [heads]."""
        (_, heads, dim), value_dim = queries.shape, values.shape[2]
        if self._is_split:
            queries, keys, values = (x[:, self._own(x.shape[1])] for x in (queries, keys, values))
        if sinks is not None:
            sinks = sinks[self._own(heads)].float()
        if self._layer.shares is None:
            values = functional.pad(values, (0, dim - value_dim)) if value_dim < dim else values.contiguous()
            self._kernels.write(pool, step.new_pages[self.place.table], self._ordered(keys), values)
        scaled = self._ordered(queries) * (self._layer.scale * dim**0.5)  # the kernels divide by that
        mixed = self._attend_views(pool, step, self._kernels.rope(scaled, step.positions, self._turns), sinks)
        if self._is_split:
            mixed = self._rank.all_gather(mixed, self._own(heads * dim), heads * dim)
        return mixed.view(-1, heads, dim)[..., :value_dim]

    def _attend(
        self,
        queries: Tensor,
        positions: Tensor,
        pool: Tensor,
        table: PageTable,
        mass: Tensor | None,
        peak: bool,
        sinks: Tensor | None,
    ) -> Tensor:
        window, cap = self._layer.window, self._layer.soft_cap
        return self._kernels.attend(queries, positions, pool, table, self._turns, window, mass, peak, cap, sinks)

    def _attend_views(self, pool: Tensor, step: Step, queries: Tensor, sinks: Tensor | None) -> Tensor:
        outputs = []
        for view in step.views:
            # The ranks' masses are added up, so heads that all of them have count on one.
            mass = view.mass[self.place.table] if self._is_split or not self._rank.index else None
            for rows, slots, table in self._chunks(view, step.positions):
                own = None if mass is None else mass[:, slots].contiguous()
                outputs.append(self._attend(queries[rows], step.positions[rows], pool, table, own, view.peak, sinks))
                if mass is not None and own is not None and own.data_ptr() != mass[:, slots].data_ptr():
                    mass[:, slots] = own
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _chunks(self, view: View, positions: Tensor) -> Iterator[tuple[slice, slice, PageTable]]:
        """The rows of each chunk of positions, the slots that they see, and the table of those."""
        table, size = view.tables[self.place.table], self._layer.chunk
        if not size:
            yield view.rows, slice(None), table
            return
        numbers, counts = (positions[view.rows] // size).unique_consecutive(return_counts=True)
        row, first_position = view.rows.start, int(table.positions[0, 0])
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            slots = slice(max(number * size - first_position, 0), (number + 1) * size - first_position)
            own = PageTable(table.pages[:, slots], table.positions[:, slots], table.ends_with_queries)
            yield slice(row, row + count), slots, own
            row += count

    def _ordered(self, x: Tensor) -> Tensor:
        return (x if self._order is None else x[..., self._order]).contiguous()

    def _own(self, width: int) -> slice:
        """This rank's part of a dimension that goes by KV heads."""
        return self._rank.columns(width, width // self._layer.pages.kv_heads) if self._is_split else slice(None)
