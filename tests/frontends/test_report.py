"""How a report prints."""

from brgemm.frontends.report import Fusion, Left, Report, Taken


def test_repeated_blocks_share_a_line():
    taken = [Taken(f"layers.{i}.fc{j}", f"8 -> {j}, float32") for i in range(30) for j in (1, 2)]
    left = (Left("embed", "it is a table"),)
    report = Report(tuple(taken), (Fusion("layers.0.fc1", "relu"),), left, 2_500_000, 0.99999)
    assert str(report).splitlines() == [
        "taken  layers.*.fc1 (x30)  8 -> 1, float32",
        "taken  layers.*.fc2 (x30)  8 -> 2, float32",
        "fused  layers.0.fc1        relu",
        "left   embed               it is a table",
        "60 taken, 1 fused, 1 left; 2.5 MB of packed weights; 99.9% of the weights taken",
    ]


def test_rows_are_merged_further_until_they_fit():
    taken = [Taken(f"net.{'a.' * i}conv", f"{i} -> 4, float32") for i in range(40)]
    assert str(Report(tuple(taken))).splitlines()[:-1] == ["taken  net.*conv (x40)  * -> 4, float32"]


def test_rows_with_nothing_in_common_are_cut_off():
    lines = str(Report(left=tuple(Left("n" * 9 * i, "r" * i) for i in range(1, 40)))).splitlines()
    assert len(lines) == 24
    assert max(map(len, lines)) < 100
    assert ".left" in lines[-2]


def test_an_empty_report():
    assert str(Report()) == "0 taken, 0 fused, 0 left; 0.0 MB of packed weights"
