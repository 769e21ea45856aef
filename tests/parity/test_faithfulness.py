"""The default method on published models, real photographs and real texts."""

import numpy as np
import pytest
from downloads import skipping_without

from bench import faithfulness, real_samples


@pytest.fixture(scope="module", params=real_samples.MODELS)
def subject(request):
    with skipping_without(request.param):
        return real_samples.subject(request.param)


def test_it_is_more_faithful_than_input_times_gradient_and_than_chance(subject):
    default, plain, chance = (
        np.mean(faithfulness.gains(subject, method))
        for method in ("auto", "input_times_gradient", None)
    )
    print(f"gains: {default:.2f}, {plain:.2f} and {chance:.2f}")
    assert default > max(plain, chance, 0)


def test_its_map_depends_on_the_last_layer(subject):
    """A rule that ignores the class gives the same map again, or its negative."""
    assert np.mean(faithfulness.likeness_with_random_head(subject)) < 0.9
