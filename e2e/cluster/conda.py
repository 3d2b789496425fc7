"""`python -m e2e.cluster.conda FOLDER PACKAGE...`: install from conda-forge."""

import asyncio
import os
import sys
from collections.abc import Sequence

from rattler import Gateway, VirtualPackage, install, solve

from e2e.cluster.cache import CACHE

_DOWNLOADS = CACHE / "conda"


async def install_packages(folder: str, packages: Sequence[str]) -> None:
    records = await solve(
        ["conda-forge"],
        packages,
        gateway=Gateway(cache_dir=_DOWNLOADS / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, folder, cache_dir=_DOWNLOADS / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_packages(sys.argv[1], sys.argv[2:]))
    # With rattler's native threads still alive, an ordinary exit sometimes segfaults.
    os._exit(0)
