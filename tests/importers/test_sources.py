import pytest

from ticktrace_importers import folders, sources

PROFILE = "out/rank_9/node-3_4711_20260131_ascend_ms"


@pytest.mark.parametrize(
    ("name", "beside", "rank"),
    [
        (f"{PROFILE}/ASCEND_PROFILER_OUTPUT/trace_view.json", f"{PROFILE}/profiler_info_5.json", 5),
        (f"{PROFILE}/PROF_1/mindstudio_profiler_output/msprof_1.json", "other", 9),
        ("Rank 2/rank12_ascend_pt/Framework/mindspore.op_range", "other", 12),
        ("rank1/profiler/device_queue_profiling_6.txt", "other", 6),
        ("step3/rank2/dump.json", "other", 2),
        ("rank4/step3/proc77/dump.json", "other", None),
    ],
)
def test_a_files_place_gives_its_rank(save, name, beside, rank):
    save(beside, "")
    assert folders.rank(save(name, "")) == rank


def test_of_a_whole_profile_each_event_is_taken_once(save, tmp_path):
    raw = ["FRAMEWORK/mindspore.op_range", "PROF_1/mindstudio_profiler_output/msprof_2026.json"]
    merged, queue = (
        "ASCEND_PROFILER_OUTPUT/TRACE_VIEW.JSON",
        "FRAMEWORK/device_queue_profiling_0.txt",
    )
    others = """FRAMEWORK/dataset_iterator_profiling_0.txt profiler_info_0.json logs/profiler.log
        PROF_1/host/start_info PROF_1/host/info.json.done PROF_1/device_0/data/stars_soc.data.0
        ASCEND_PROFILER_OUTPUT/kernel_details.csv FRAMEWORK/cpu_op_execute_timestamp_0.txt
        .hidden/a"""
    paths = {name: save(f"{PROFILE}/{name}", "") for name in (*raw, merged, queue, *others.split())}
    (tmp_path / "out" / "loop").symlink_to(tmp_path)
    found = sources.find(tmp_path)

    def taken(*imported):
        covered = sources.find_duplicates(found, imported)
        return {source.path for source in found} - covered.keys()

    assert taken() == {paths[merged], paths[queue]}
    assert taken(paths[raw[0]]) == {paths[name] for name in (*raw, queue)}
    assert folders.host(paths[merged]) == "node-3"


def test_an_xplane_file_gives_way_to_the_json_beside_it(save, tmp_path):
    xplane, trace = save("a.xplane.pb", ""), save("a.trace.json.gz", "")
    save("b.xplane.pb", "")
    assert sources.find_duplicates(sources.find(tmp_path)) == {xplane: trace}
