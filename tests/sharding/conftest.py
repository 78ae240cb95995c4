import jax
import pytest


@pytest.fixture(autouse=True)
def references_on_the_cpu(request):
    """The meshes are of CPU devices, and a GPU would round their f32 references to tf32."""
    is_for_gpu = request.node.get_closest_marker("gpu")
    with jax.default_device(None if is_for_gpu else jax.devices("cpu")[0]):
        yield
