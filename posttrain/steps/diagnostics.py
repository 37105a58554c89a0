"""The `check_attention` step, which `stepwell doctor` runs on real devices."""

from executor import Artifact, Context, step


@step(version="1", warm="posttrain")
def check_attention(ctx: Context, after: Artifact | None = None) -> dict:
    """Compare the kernel that training would choose here with plain attention, in values and gradients."""
    from posttrain.nn import kernel_check

    return kernel_check.compare()
