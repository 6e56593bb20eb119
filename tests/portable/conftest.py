"""With `--confcutdir tests/portable`, pytest leaves out the fixtures above, which import torch."""

import numpy as np
import pytest


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def precision(request):
    return request.param
