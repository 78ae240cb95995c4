"""A progress bar for checkpoints, which may take minutes to load or save."""

import sys
from collections.abc import Iterator


def with_progress(sizes: dict[str, int], title: str, is_shown: bool | None) -> Iterator[str]:
    """Each name in turn. By default there is a bar only where someone is watching."""
    if is_shown is None:
        is_shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not is_shown:
        yield from sizes
        return
    from tqdm.auto import tqdm  # late, as it may import a notebook's widgets

    with tqdm(desc=title, total=sum(sizes.values()), unit="B", unit_scale=True) as bar:
        for name, size in sizes.items():
            yield name
            bar.update(size)
