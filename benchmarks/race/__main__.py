import argparse
from pathlib import Path

from benchmarks import race
from benchmarks.measure import Link
from benchmarks.race.report import Heat, draw, print_tables
from benchmarks.race.runs import FreeRuns, Runs
from benchmarks.race.search import SEARCHES, Race
from benchmarks.workloads import WORKLOADS

USUAL = {"workers": 4, "links": [Link(20), Link(100), Link(1000), Link(100, 40)], "tries": 5, "repeats": 3}
FINETUNE = {"workers": 2, "links": [Link(100)], "tries": 2, "repeats": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=race.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["transformer", "cnn", "finetune"])
    parser.add_argument("--links", nargs="+", type=Link.parse, help=Link.parse.__doc__)
    parser.add_argument("--methods", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--workers", type=int, help="4, or 2 for the fine-tune")
    parser.add_argument("--tries", type=int, help="settings a peer may train for each link: 5, or 2 for the fine-tune")
    parser.add_argument("--repeats", type=int, help="runs of sparsewire to average: 3, or 1 for the fine-tune")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path("runs/race"))
    parser.add_argument("--plot", type=Path, help="race.png among the results, unless given")
    parser.add_argument("--again", action="store_true", help="time everything anew, and keep the peers' losses")
    parser.add_argument("--free", action="store_true", help=FreeRuns.__doc__)
    options = parser.parse_args()
    heats = []
    for name in options.workloads:
        defaults = FINETUNE if name == "finetune" else USUAL
        workers, links, tries, repeats = (getattr(options, key) or value for key, value in defaults.items())
        WORKLOADS[name].model(0)  # Download what the workers need: their hosts cannot.
        WORKLOADS[name].validation()
        folder = options.results / f"{name}-{workers}"
        for path in {*folder.glob("sparsewire*.json"), *folder.glob("*step[._]*")} if options.again else []:
            path.unlink()
        for link in links:
            runs = (FreeRuns if options.free else Runs)(WORKLOADS[name], workers, link, options.seed, folder, repeats)
            contest = Race(runs, round(WORKLOADS[name].steps * options.scale))
            peers = {peer: contest.search(SEARCHES[peer], tries) for peer in options.methods}
            heats.append(Heat(name, workers, link, contest.ours, peers))
    print_tables(heats)
    draw(heats, options.plot or options.results / "race.png")


if __name__ == "__main__":
    main()
