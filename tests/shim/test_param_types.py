import json

from flax.traverse_util import flatten_dict, unflatten_dict

from algoperf_shim import param_utils, spec


def test_types_are_those_of_the_official_workloads(test_files):
    for workload in json.loads((test_files / "upstream/workloads.json").read_text()).values():
        shapes = {path: spec.ShapeTuple(shape) for path, shape, _ in workload["params"]}
        types = flatten_dict(param_utils.jax_param_types(unflatten_dict(shapes, "/")), sep="/")
        expected = {path.lower(): kind for path, _, kind in workload["params"]}
        assert {path: kind.name for path, kind in types.items()} == expected
