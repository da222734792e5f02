"""The reader of XLA's dumps, against programs whose contents are known."""

import math

import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.cost.hlo import contents_of, scratch_bytes


@given(st.lists(st.integers(1, 50), max_size=3), st.integers(1, 9), st.sampled_from([8, 16, 32]))
def test_a_collective_counts_once_for_each_iteration_of_its_loop(shape, iterations, bits):
    array = f"s{bits}[{','.join(map(str, shape))}]{{0}}"
    text = f"""HloModule m

%body.1 (p: ({array})) -> ({array}) {{
  %start = ({array}, {array}) all-gather-start(%p), metadata={{op_name="a while(b)"}}
  ROOT %done = {array} all-gather-done(%start)
}}

ENTRY %main (x: {array}) -> {array} {{
  %sum = ({array}, /*index=1*/f32[]) all-reduce(%x, %y), to_apply=%add
  %loop = ({array}) while(%x), condition=%c, body=%body.1, backend_config={{"known_trip_count":{{"n":"{iterations}"}}}}
}}
"""  # noqa: E501
    size = math.prod(shape) * bits // 8
    counts = {"all-reduce": 1, "all-gather": iterations}
    assert contents_of(text) == (
        counts,
        {"all-reduce": size + 4, "all-gather": iterations * size},
        0,
    )


def test_it_reads_what_the_compiler_at_hand_writes(tmp_path):
    def function(x):
        x = jax.lax.fori_loop(
            0, 3, lambda _, x: jax.lax.cond(x[0, 0] > 0, jnp.sin, lambda x: x @ x, x), x
        )
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x @ x / 2, x)

    compiled = jax.jit(function).lower(jnp.ones((256, 256))).compile({"xla_dump_to": str(tmp_path)})
    assert contents_of(compiled.as_text()).stalls == 4
    (dump,) = tmp_path.glob("*after_optimizations-buffer-assignment.txt")
    sizes = compiled.memory_analysis()
    expected = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    assert expected <= scratch_bytes(dump.read_text()) < expected + 1000  # Its constants count.
