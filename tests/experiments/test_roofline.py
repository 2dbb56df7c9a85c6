"""The bound, on programs small enough to work out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ceg_jax.decoding import search
from ceg_jax.hardware.roofline import LAUNCH_SECONDS, Rates, kernels, least_seconds

PROGRAM = """HloModule jit_step, is_scheduled=true, num_partitions=8

%read_a_row (table: f32[100,10], row: s32[]) -> f32[1,10] {
  %table = f32[100,10]{1,0} parameter(0)
  %row = s32[] parameter(1)
  ROOT %slice = f32[1,10]{1,0} dynamic-slice(%table, %row, %row), dynamic_slice_sizes={1,10}
}

%write_a_row (table: f32[100,10], new: f32[1,10], row: s32[]) -> f32[100,10] {
  %table = f32[100,10]{1,0} parameter(0)
  %new = f32[1,10]{1,0} parameter(1)
  %row = s32[] parameter(2)
  ROOT %update = f32[100,10]{1,0} dynamic-update-slice(%table, %new, %row, %row)
}

%body (carry: (f32[100,10], s32[])) -> (f32[100,10], s32[]) {
  %carry = (f32[100,10]{1,0}, /*index=1*/s32[]) parameter(0)
  %table = f32[100,10]{1,0} get-tuple-element(%carry), index=0
  %row = s32[] get-tuple-element(%carry), index=1
  %read = f32[1,10]{1,0} fusion(%table, %row), kind=kLoop, calls=%read_a_row
  %written = f32[100,10]{1,0} fusion(%table, %read, %row), kind=kLoop, calls=%write_a_row
  ROOT %next = (f32[100,10]{1,0}, s32[]) tuple(%written, %row)
}

ENTRY %main (a: bf16[20,30], b: bf16[30,40], w: f32[100,10], carry: (f32[100,10], s32[])) -> f32[100,10] {
  %a = bf16[20,30]{1,0} parameter(0)
  %b = bf16[30,40]{1,0} parameter(1)
  %w = f32[100,10]{1,0} parameter(2)
  %carry = (f32[100,10]{1,0}, s32[]) parameter(3)
  %half = (bf16[20,40]{1,0}, s8[999]{0}) custom-call(%a, %b), custom_call_target="__cublas$gemm", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}
  %full = f32[10,10]{1,0} dot(%w, %w), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  %known = (f32[100,10]{1,0}, s32[]) while(%carry), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %unknown = (f32[100,10]{1,0}, s32[]) while(%known), body=%body
  %gather = (f32[100,10]{1,0}, f32[400,10]{1,0}) all-gather-start(%w), replica_groups={{0,1,2,3},{4,5,6,7}}
  %gathered = f32[400,10]{1,0} all-gather-done(%gather)
  %scatter = f32[100,10]{1,0} reduce-scatter(%gathered), replica_groups=[2,4]<=[8]
  ROOT %sum = f32[100,10]{1,0} all-reduce(%scatter), replica_groups={}
}
"""


def test_each_kernel_is_charged_its_arithmetic_and_traffic():
    found = [(k.operation.name, k.runs, k.flops, k.moved, k.sent) for k in kernels(PROGRAM, trips=[7])]
    assert found == [
        ("half", 1, 2 * 20 * 30 * 40, 2 * (600 + 1200 + 800), 0),
        ("full", 1, 2 * (2 * 10 * 100 * 10), 4 * (1000 + 1000 + 100), 0),
        ("read", 3, 0, 40 + 40 + 4, 0),
        ("written", 3, 0, 3 * 40 + 4, 0),
        ("read", 7, 0, 40 + 40 + 4, 0),
        ("written", 7, 0, 3 * 40 + 4, 0),
        ("gather", 1, 0, 4000 + 4000 + 16000, 3 * 4000),
        ("scatter", 1, 0, 16000 + 4000, 3 * 4000),
        ("sum", 1, 0, 2 * 4000, 2 * 4000 * 7 / 8),
    ]


def test_a_kernel_takes_the_time_of_its_slowest_part_and_at_least_a_launch():
    products, collectives = 48000 / 1e9 + 40000 / 1e9, (12000 + 12000 + 7000) / 1e7
    seconds = least_seconds(PROGRAM, Rates(flops=1e9, memory=1e9, link=1e7), trips=[7])
    assert seconds == pytest.approx(products + collectives + 20 * LAUNCH_SECONDS)


@pytest.mark.parametrize(("items", "longest"), [(4, 30), (48, 20)])
def test_the_estimated_trips_are_those_that_the_search_makes(items, longest):
    limits, widths = np.random.default_rng(0).integers(1, longest, (2, items), np.int32), []

    def never_ending(cache, tokens, *_):
        jax.debug.callback(lambda: widths.append(tokens.shape[1]), ordered=True)
        logits = jax.nn.one_hot(jnp.full(tokens.shape, 4), 5)
        return logits, logits, cache

    prompts = search.Items(np.zeros((2, items, 1), np.int32), limits, np.zeros((2, items, 2), np.uint32))
    run = jax.jit(lambda prompts: search.search(never_ending, (), prompts, search.Strategy(30, end=2)))
    np.testing.assert_array_equal(run(prompts).lengths, limits)
    jax.effects_barrier()
    turns = [widths.count(width) for width in dict.fromkeys(widths)]
    assert search.search_trips(limits) == ([turns[0], 1, *turns[1:]] if turns[1:] else turns)


def program(*lines, devices=1):
    return "\n".join([f"HloModule m, num_partitions={devices}", "ENTRY %main () -> f32[] {", *lines, "}"])


@pytest.mark.parametrize(
    ("left", "right", "result", "how", "flop"),
    [
        ("bf16[64,32]", "bf16[32,16]", "bf16[64,16]", "dim_labels=bf_io->bf", 2 * 64 * 32 * 16),
        (
            "bf16[4,64,32]",
            "bf16[4,32,16]",
            "bf16[4,64,16]",
            "window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf",
            4 * 2 * 64 * 32 * 16,
        ),
        (
            "bf16[64,32,1]",
            "bf16[32,4,16]",
            "bf16[64,4,16]",
            "window={size=4 pad=3_3 rhs_reversal=1}, dim_labels=bf0_i0o->b0f",
            4 * 2 * 64 * 32 * 16,
        ),
    ],
    ids=["a product", "a batch of products", "a product with two free axes"],
)
def test_a_tpus_convolution_counts_as_the_product_that_it_is(left, right, result, how, flop):
    text = program(
        f"%a = {left} parameter(0)", f"%b = {right} parameter(1)", f"ROOT %c = {result} convolution(%a, %b), {how}"
    )
    assert [kernel.flops for kernel in kernels(text)] == [flop]


@pytest.mark.parametrize(
    ("groups", "sent", "abroad"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", 6000, 0),
        ("[2,4]<=[8]", 6000, 0),
        ("{{0,4},{1,5},{2,6},{3,7}}", 4000, 4000),
        ("[4,2]<=[2,4]T(1,0)", 4000, 4000),
        ("{}", 7000, 1750),
    ],
)
def test_only_what_crosses_between_hosts_takes_the_network(groups, sent, abroad):
    text = program(
        "%a = f32[1000] parameter(0)", f"ROOT %b = f32[1000] all-reduce(%a), replica_groups={groups}", devices=8
    )
    [kernel] = kernels(text, hosts=2)
    assert (kernel.sent, kernel.sent_abroad) == (sent, abroad)
    assert kernel.seconds(Rates(1, math.inf, link=100, network=10)) == max(sent / 100, abroad / 10)
