from executor import setting, step
from executor.identity.graph import Graph


def test_a_new_parameter_keeps_the_hash_at_its_old_value():
    @step(version="1")
    def scale(ctx, x): ...

    released = scale(3)

    @step(version="1")
    def scale(ctx, x, by: float = setting(1.0, omit_at=1.0), threads: int = setting(4, identity=False)): ...

    old, default, spelled, changed = Graph().add([released, scale(3), scale(3, 1, 8), scale(3, by=2)])
    assert old == default == spelled != changed
    assert scale(3).arguments == {"x": 3, "by": 1.0, "threads": 4}
