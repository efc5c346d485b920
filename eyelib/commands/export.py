"""Write a table for a spreadsheet or a paper, without replacing anything by accident."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from eyelib.errors import EyelibError
from eyelib.runs import RECORD, as_csv
from eyelib.storage import write_bytes


def check_free(out: Path, suffixes: Sequence[str], replace: bool) -> None:
    """Refuse an `--out` that can't be written, or that holds something already."""
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise EyelibError(f"`--out` is {out}. Give a file that ends in {' or '.join(suffixes)}.")
    if not out.parent.is_dir():
        raise EyelibError(f"There is no folder {out.parent}. Create it, or choose another `--out`.")
    if out.exists() and (out.parent / RECORD).exists():
        raise EyelibError(f"{out} is in a run folder, and is never replaced. Choose another name.")
    if out.exists() and not replace:
        raise EyelibError(f"{out} exists. Choose another `--out`, or add `--replace`.")


def export(out: Path, numbers: pd.DataFrame, printed: pd.DataFrame, replace: bool) -> None:
    """`numbers` for a .csv file, or `printed` as a LaTeX tabular for a .tex file."""
    check_free(out, [".csv", ".tex"], replace)
    if out.suffix.lower() == ".csv":
        write_bytes(out, as_csv(numbers))
        return
    # Plain LaTeX prints < and > as other signs, and reads a [ after a row's end as an option.
    signs = {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}
    text = printed.to_latex(index=False, escape=True, float_format="%.3f", na_rep="-")
    write_bytes(out, text.translate(str.maketrans(signs)).encode())
