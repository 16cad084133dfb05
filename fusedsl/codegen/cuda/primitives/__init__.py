"""All that a generated kernel may call.

Kernels import from here and from nowhere else. On a GPU the names are numba intrinsics; under
`NUMBA_ENABLE_CUDASIM=1` they are the pure-Python ones in `simulator`.
"""

import os
from typing import TYPE_CHECKING

if not TYPE_CHECKING and os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
    from fusedsl.codegen.cuda.simulator import *  # noqa: F403
else:
    from fusedsl.codegen.cuda.primitives.arithmetic import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.atomics import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.blocks import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.halves import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.loops import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.memory import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.random import *  # noqa: F403
    from fusedsl.codegen.cuda.primitives.threads import *  # noqa: F403
