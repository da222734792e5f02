"""Whatever works with `optax.adamw` works with each whole optimizer. It is run through it too."""

import collections
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from submissions import optim

from ..support import assert_close
from .loops import (
    LAYERS,
    LIBRARIES,
    OURS,
    RATE,
    SIDE,
    STEPS,
    Loop,
    assert_same_run,
    drawn,
    factory,
    layer_of,
    like,
    make,
    plain,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.device_count() != 4, reason="it needs JAX_NUM_CPU_DEVICES=4"),
    pytest.mark.usefixtures("other_peoples_code"),
    pytest.mark.parametrize("name", ["adamw", *OURS]),
]
each_library = pytest.mark.parametrize("loop", LIBRARIES.values(), ids=LIBRARIES)


@functools.cache
def alone(name):
    return Loop(make(name)).train()


def mesh_of(*kinds):
    names = ("data", "model")[: len(kinds)]
    return jax.make_mesh((4,) if len(kinds) == 1 else (2, 2), names, axis_types=kinds)


def fraction_per_device(state):
    shards = [shard for x in jax.tree.leaves(state) for shard in x.addressable_shards]
    held = collections.Counter()
    for shard in shards:
        held[shard.device] += shard.data.nbytes
    return max(held.values()) / sum(x.nbytes for x in jax.tree.leaves(state))


def labels(frozen):
    def label(path, _):
        return "frozen" if layer_of(path)[0] == frozen else "trained"

    return lambda params: jax.tree.map_with_path(label, params)


def test_a_restore_that_reorders_the_keys_changes_nothing(name):
    start, optimizer = drawn(0, [str(n) for n in range(11)]), make(name)
    params = {n: start[str(n)] for n in range(11)}
    state = optimizer.update(params, optimizer.init(params), params)[1]
    expected = optimizer.update(params, state, params)[0]
    for loaded in (start, list(params.values())):
        restored = serialization.from_bytes(optimizer.init(loaded), serialization.to_bytes(state))
        found = optimizer.update(loaded, restored, loaded)[0]
        assert_close({n: found[str(n) if loaded is start else n] for n in range(11)}, expected)


@each_library
def test_optax_maps_over_what_has_the_parameters_shapes(name, loop):
    run = loop(optimizer := make(name))
    state = optimizer.init(run.params)
    marked = optax.tree_map_params(
        optimizer, jnp.ones_like, state, transform_non_params=lambda x: 0
    )
    shapes = {x.shape for x in jax.tree.leaves(run.params)}
    mirrored = [x for x in jax.tree.leaves(state) if x.shape in shapes]
    assert jax.tree.structure(marked) == jax.tree.structure(state)
    assert mirrored and sum(np.sum(x) for x in jax.tree.leaves(marked)) == sum(
        x.size for x in mirrored
    )


def test_specs_and_partition_names_reach_the_state(name):
    optimizer, mesh, params = make(name), mesh_of(AxisType.Auto), drawn(0)
    specs = jax.tree.map(lambda _: P("data"), params)
    mapped = optax.tree_map_params(
        optimizer,
        lambda x, spec: x if isinstance(x, optax.MaskedNode) else spec,
        optimizer.init(params),
        specs,
        transform_non_params=lambda _: P(),
        is_leaf=lambda x: isinstance(x, optax.MaskedNode),
    )
    assert optax.tree_utils.tree_get(mapped, "mu")["up"]["bias"] == P("data")

    boxed = jax.tree.map(lambda x: nn.Partitioned(x, ("data", None)[: x.ndim]), params)
    places = nn.get_sharding(jax.eval_shape(optimizer.init, boxed), mesh)
    assert fraction_per_device(jax.jit(optimizer.init, out_shardings=places)(boxed)) <= 0.3


@each_library
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_holds_its_shard_and_the_run_is_the_same(name, loop, kind):
    place = NamedSharding(mesh_of(kind), P("data"))
    run = loop(make(name), place)
    assert fraction_per_device(run.state) <= 0.3
    assert fraction_per_device(run.train().state) <= 0.3 and fraction_per_device(run.params) == 0.25
    assert_same_run(run.params, alone(name).params, name)


@pytest.mark.parametrize("kinds", [(AxisType.Explicit,) * 2, (AxisType.Auto,) * 2], ids=str)
def test_odd_shapes_on_two_axes_inside_one_program(name, kinds):
    function, keys = factory(name)
    optimizer, mesh = (
        optax.inject_hyperparams(function)(learning_rate=RATE, **keys),
        mesh_of(*kinds),
    )
    shapes = {"a": (34, 22), "b": (22, 46), "c": (46, 10)}
    params = {n: np.random.default_rng(0).normal(size=s).astype("f") for n, s in shapes.items()}

    def step(params, state):
        updates, state = optimizer.update(params, state, params)
        return optax.apply_updates(params, updates), state

    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else jax.sharding.use_mesh(mesh):
        params = jax.device_put(params, P("data", "model"))
        params, state = jax.jit(step)(params, jax.jit(optimizer.init)(params))
    assert fraction_per_device(params) == 0.25 and fraction_per_device(state) <= 0.3
    whole = jax.eval_shape(optimizer.init, jax.device_get(params))  # It restores on one device.
    assert jax.tree.map(jnp.shape, whole) == jax.tree.map(jnp.shape, state)


def test_inside_shard_map_a_matrix_is_whole_or_refused(name):
    def first_steps(optimizer, params):
        state = optimizer.init(params)
        return optimizer.update(params, optimizer.update(params, state, params)[1], params)[0]

    def mapped(spec, check_vma=True, **keys):
        specs = {"in_specs": spec, "out_specs": spec, "check_vma": check_vma}
        steps = functools.partial(first_steps, make(name, **keys))
        return jax.shard_map(steps, mesh=mesh_of(AxisType.Auto), **specs)

    params = {"w": drawn(0)["up"]["kernel"]}
    if name == "adamw":
        expected = first_steps(make(name), params)
        return assert_close(jax.jit(mapped(P("data")))(params), expected, atol=1e-7)
    with pytest.raises(ValueError, match=r"w or its gradient is split .* outside shard_map"):
        jax.eval_shape(mapped(P("data")), params)
    with pytest.raises(ValueError, match=r"check_vma=False.* `per_device=True`"):
        jax.eval_shape(mapped(P(), False), params)
    copies = {"w": np.tile(params["w"], (4, 1))}
    for run, given in ((mapped(P()), params), (mapped(P("data"), per_device=True), copies)):
        assert jax.eval_shape(run, given)["w"].shape == given["w"].shape
    each = jax.pmap(functools.partial(first_steps, make(name)), "data")
    assert np.isfinite(each({"w": np.stack([params["w"]] * 4)})["w"]).all()


@each_library
def test_injected_numbers_change_nothing(name, loop):
    function, keys = factory(name)
    run = loop(optax.inject_hyperparams(function)(learning_rate=RATE, **keys)).train()
    assert_same_run(run.params, alone(name).params, name)
    if name != "adamw":
        assert float(optim.applied_rate(run.state)) == pytest.approx(
            float(optim.applied_rate(alone(name).state)), 1e-4
        )


def test_a_schedule_is_the_learning_rate_whether_it_is_given_or_injected(name):
    schedule, (function, keys) = optax.linear_schedule(0, RATE, 3), factory(name)
    keys |= {} if name == "adamw" else {"warmup_factor": 0.5}
    given = Loop(function(learning_rate=schedule, **keys)).train()
    injected = Loop(optax.inject_hyperparams(function)(learning_rate=schedule, **keys)).train()
    assert_same_run(injected.params, given.params, name)
    assert injected.state.hyperparams["learning_rate"] == pytest.approx(RATE)
    assert name == "adamw" or optim.applied_rate(injected.state) == pytest.approx(RATE)


@each_library
def test_accumulation_and_skipped_steps(name, loop):
    several = optax.MultiSteps(make(name), 2)
    inner = optax.GradientTransformation(several.init, several.update)
    run = loop(jitted(optax.apply_if_finite(inner, 9)))
    for step in range(1, STEPS + 1):
        for factor in (0.5, np.nan, 1.5):
            run.apply(
                like(
                    run.params, jax.tree.map(lambda x, f=factor: x * f, drawn(step, sorted(LAYERS)))
                )
            )
    assert_same_run(run.params, alone(name).params, name)
    if name == "sprint":
        expected = optim.averaged_params(alone(name).state, alone(name).params)
        assert_same_run(optim.averaged_params(run.state, run.params), expected, name)


def jitted(optimizer):
    return optax.GradientTransformation(optimizer.init, jax.jit(optimizer.update))


def frozen_by(how, optimizer):
    def is_frozen(params):
        return jax.tree.map(lambda label: label == "frozen", labels("up")(params))

    stop = optax.masked(optax.set_to_zero(), is_frozen)
    if how == "partition":
        parts = {"trained": optimizer, "frozen": optax.set_to_zero()}
        return optax.multi_transform(parts, labels("up"))
    if how == "masked":
        others = optax.masked(optimizer, lambda p: jax.tree.map(lambda x: not x, is_frozen(p)))
        return optax.chain(others, stop)
    return optax.chain(optimizer, stop) if how == "after" else optax.chain(stop, optimizer)


@each_library
@pytest.mark.parametrize("how", ["partition", "masked", "after", "before"])
def test_what_is_frozen_stays_as_it_is(name, loop, how):
    run, history = loop(frozen_by(how, make(name))), []
    for _ in range(STEPS):
        history.append(plain(run.train(1).params))
    assert_close(history[-1]["up"], drawn(0)["up"])
    assert np.abs(history[-1]["down"]["kernel"] - drawn(0)["down"]["kernel"]).max() > RATE / 10
    if name == "sprint":
        average, span = history[0], 0.12 * 5**0.25
        for earlier, weights in enumerate(history):
            rate = 1 / (1 + span * earlier)
            average = jax.tree.map(lambda a, w, rate=rate: a + rate * (w - a), average, weights)
        found = plain(optim.averaged_params(run.state, run.params))
        assert_close(found["up"], drawn(0)["up"])
        assert_close(found, average, atol=1e-6)


@pytest.mark.parametrize("layout", ["pytorch", "second axis", "named axes"])
def test_a_layout_changes_nothing(name, layout):
    """Three layers of (in, out) kernels, against the same numbers as other libraries keep them."""

    def separate(kernels):
        return {f"block_{n}": {"kernel": kernel} for n, kernel in enumerate(kernels)}

    def stored(kernels):
        if layout == "pytorch":
            return {f"block_{n}.weight": kernel.T for n, kernel in enumerate(kernels)}
        stack = np.stack(kernels, 1 if layout == "second axis" else 2)
        if layout == "named axes":
            return {"mix": nn.LogicallyPartitioned(stack, ("embed", "mlp", "layers"))}
        return {"layers": {"a": {"kernel": stack[:, :2]}, "b": {"kernel": stack[:8, :2]}}}

    def second_update(params, grads):
        optimizer, bare = make(name, **{"soap": {"block_size": 2}}.get(name, {})), nn.unbox(params)
        state = optimizer.update(nn.unbox(grads[0]), nn.unbox(optimizer.init(params)), bare)[1]
        return optimizer.update(nn.unbox(grads[1]), state, bare)[0]

    values = np.random.default_rng(0).normal(0, 0.05, (3, 3, 2 * SIDE, SIDE)).astype("f")
    found = second_update(stored(list(values[0])), [stored(list(x)) for x in values[1:]])
    if layout == "second axis":
        values = [[*x[:2], *x[:2, :8]] for x in values]
    expected = second_update(separate(values[0]), [separate(x) for x in values[1:]])
    kernels = [np.asarray(layer["kernel"]) for layer in expected.values()]
    wanted = (
        stored(kernels)
        if layout != "second axis"
        else [np.stack(kernels[n : n + 2], 1) for n in (0, 2)]
    )
    assert_close(jax.tree.leaves(found), jax.tree.leaves(wanted), atol=RATE / 100)
