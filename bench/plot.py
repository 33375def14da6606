"""`python -m bench.plot` redraws the README's figure from the tables in docs/benchmarks.md."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {"Criterion": "Criterion, forward and backward", "Whole step": "Whole training step"}


def read_times(heading: str) -> dict[str, tuple[float, float, str]]:
    """The stock and patched milliseconds and the speedup of each row under `heading`."""
    section = (DOCS / "benchmarks.md").read_text("utf-8").split(f"### {heading}\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return {
        f"{model}\n{size}": (
            float(stock.replace(",", "")),
            float(patched.replace(",", "")),
            speedup,
        )
        for model, size, stock, patched, speedup, *_ in rows
    }


def draw_panel(axes: Axes, title: str, times: dict[str, tuple[float, float, str]]) -> None:
    stock, patched, speedups = zip(*times.values(), strict=True)
    positions = range(len(times))
    axes.barh([y - 0.2 for y in positions], stock, 0.4, color="0.7", label="stock")
    bars = axes.barh([y + 0.2 for y in positions], patched, 0.4, color="C0", label="patch_model")
    axes.bar_label(bars, [speedup.split()[0] for speedup in speedups], padding=3)
    axes.set_yticks(positions, times, fontsize=8)
    axes.set(title=title, xlabel="milliseconds", xscale="log", xlim=(1, 3 * max(stock)))
    axes.invert_yaxis()


def main() -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, (heading, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        draw_panel(axes, f"{title}, 2 CPU cores", read_times(heading))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
