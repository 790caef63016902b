from expcore.runs.clock import read_times


def test_a_resume_counts_neither_the_pause_nor_the_lost_steps(tmp_path):
    (tmp_path / "times.csv").write_text("0,0.000\n10,1.000\n30,3.000\n20,0.000\n40,4.000\n5")
    assert read_times(tmp_path / "times.csv") == [(0, 0), (10, 1), (20, 2), (40, 6)]
