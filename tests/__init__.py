import os

import torch

# Triton reads this when it is first imported, which other libraries may do before our tests.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
