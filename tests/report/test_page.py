"""The page, in real Chromium."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hangproof.cli import main
from stored_runs import copy_of, widen

KEYS = {
    "tab": "\ue004",
    "enter": "\ue007",
    "left": "\ue012",
    "right": "\ue014",
    "down": "\ue015",
    "home": "\ue011",
}
HOSTILE = "</script></pre></title><img src=x onerror=document.title='owned'>\"'&amp;<!--"
LEAST_CONTRAST = """
    const light = (colour) => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map((v) => v / 255)
            .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (e) => {
        const colour = getComputedStyle(e).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : colour;
    };
    const ratios = [...document.querySelectorAll("main *")]
        .filter((e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE))
        .map((e) => light(getComputedStyle(e)[e.closest("svg") ? "fill" : "color"]) / light(behind(e)));
    return [Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))), light(behind(document.body))];
"""


@pytest.fixture(autouse=True)
def outside_actions(monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


def explained(folder):
    assert main(["explain", "--out", str(folder / "page"), str(folder)]) == 1
    return folder / "page/report.html"


def page_of(verdict):
    return Path(verdict.run_dir) / "report.html"


@pytest.fixture
def skipped_batch(tmp_path):
    """Rank 1 of 3 got a NaN in its 21st step, and skipped the backward pass."""
    return explained(copy_of("format-1", tmp_path))


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (390, 844)])
def test_the_first_screen_has_the_verdict_the_line_and_the_fix(tab, skipped_batch, width, height):
    tab.open(skipped_batch, width, height)
    assert tab.texts(".outcome, .certainty") == ["HANG", "certain"]
    assert tab.texts("h1")[0].startswith("Rank 1 skipped the all_reduce")
    assert tab.texts(".source mark") == ["▶ 14 loss.backward()"]
    assert "if not torch.isfinite(loss):" in tab.texts(".source")[0]
    assert "decide together" in tab.texts(".fix")[0].lower()
    assert all(map(tab.is_on_first_screen, ("h1", ".source mark", ".fix")))
    assert tab.browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    tab.browser.execute_script("scrollTo(0, document.getElementById('timeline').offsetTop)")
    assert tab.is_on_first_screen(".blamed .diverges")


def test_it_asks_for_nothing_but_itself(tab, skipped_batch):
    tab.open(skipped_batch)
    events = [json.loads(entry["message"])["message"] for entry in tab.browser.get_log("performance")]
    asked = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
    assert {url for url in asked if not url.startswith(("data:", "chrome"))} == {skipped_batch.as_uri()}


def test_the_timeline_folds_steps_and_marks_in_words(tab, skipped_batch):
    tab.open(skipped_batch)
    assert tab.texts("tbody th") == ["ranks 0 and 2", "rank 1 culprit"]
    assert tab.texts("th.split") == ["46: first divergence"]
    assert len(tab.texts("th.repeat")) == 2
    assert len(tab.all("tbody tr:first-child button")) < 20  # for 64 collectives
    marks = [mark.accessible_name for mark in tab.all("tr.blamed button b")]
    assert marks == ["injected fault", "first divergence", "waiting"]
    assert tab.texts("td:has(.fault) + td .diverges") == ["≠all_reduce train.py:14, after 2 forward passes"]


def test_a_click_shows_arguments_and_stack(tab, skipped_batch):
    tab.open(skipped_batch)
    tab.one("tbody tr:first-child .waits").click()
    assert tab.texts("#detail h3") == ["all_reduce on ranks 0 and 2"]
    facts = dict(zip(tab.texts("#detail dt"), tab.texts("#detail dd"), strict=True))
    expected = {"collective": "64", "elements": "9", "dtype": "float32", "waits for": "rank 1"}
    assert {name: facts[name] for name in expected} == expected
    assert tab.texts("#detail .stack code") == ["loss.backward()"]
    assert "graph.py" not in tab.one("#detail").text
    tab.one("#detail summary").click()
    assert "torch/autograd/graph.py" in tab.one("#detail").text


def test_the_keyboard_is_enough(tab, skipped_batch):
    def press(key):
        tab.browser.switch_to.active_element.send_keys(KEYS[key])
        return tab.texts("#detail h3")[0]

    tab.open(skipped_batch)
    assert press("tab") == "all_reduce on rank 1"
    assert tab.browser.switch_to.active_element.value_of_css_property("outline-style") == "solid"
    assert press("left") == "Injected nan:rank=1,step=21 on rank 1"
    assert press("home") == "init_process_group on rank 1"
    press("tab")
    press("enter")
    assert "distributed_c10d.py" in tab.one("#detail").text


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_is_legible(tab, skipped_batch, scheme):
    tab.open(skipped_batch, scheme=scheme)
    contrast, background = tab.browser.execute_script(LEAST_CONTRAST)
    assert contrast >= 4.5
    assert (background > 0.5) == (scheme == "light")


def test_waits_stacks_and_output_of_a_live_run(tab, run_job):
    body = """
        def work():
            print("rank", rank, "is here")
            if rank == 0:
                dist.recv(x, 1)
            elif rank == 1:
                dist.recv(x, 2)
            else:
                dist.barrier()
        work()
    """
    tab.open(page_of(run_job(body, nproc=3)))
    assert tab.texts("#waits .name") == ["rank 0", "rank 1", "rank 2"]
    assert {edge.get_attribute("data-edge") for edge in tab.all(".edge")} == {"0>1", "1>2", "2>0", "2>1"}
    assert tab.texts("#stacks .card > .branch > .stack code") == ["work()"]
    assert tab.texts("#stacks .branch .branch code") == [
        "dist.recv(x, 1)",
        "dist.recv(x, 2)",
        "dist.barrier()",
    ]
    tab.all("#output summary")[2].click()
    assert tab.all("#output pre")[2].text == "rank 2 is here"
    assert "torch" in tab.texts("#replay dt")


def test_the_replay_command_replays(tab, run_job, tmp_path):
    body = "dist.barrier()\nif rank == int(sys.argv[2]):\n    dist.barrier()\nprint(hash('seeded'))\n"
    first = run_job(body, args=["it's $HOME", 1], faults=["delay:rank=0,op=barrier,seconds=0.01"])
    tab.open(page_of(first))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        tab.one(".command").text, shell=True, env={**os.environ, "PATH": path}, capture_output=True
    )
    again = json.loads((tmp_path / ".hangproof/runs/0002/report.json").read_text())
    assert (done.returncode, again["summary"], again["faults"]) == (1, first.summary, first.faults)
    assert done.stdout == (Path(first.run_dir) / "rank-0.stdout.log").read_bytes()


def test_users_text_stays_text(tab, run_job, tmp_path):
    name = "<b onmouseover=x>&lt;"
    (tmp_path / name).mkdir()
    helper = f"def fail():\n    raise ValueError({HOSTILE!r})  # {HOSTILE}\n"
    (tmp_path / name / "helper.py").write_text(helper)
    body = f"""
        sys.path.append({name!r})
        import helper
        os.write(1, {HOSTILE!r}.encode() + b"\\x1b[31m red\\x1b]0;title\\x07 \\xff\\x00\\n10%\\r100%\\n")
        dist.barrier()
        helper.fail()
    """
    tab.open(page_of(run_job(body, args=[HOSTILE])))
    assert tab.all("img, [onmouseover], [onerror]") == []
    assert len(tab.all("script")) == 1
    assert HOSTILE in tab.browser.title
    for selector in ("h1", ".source mark", ".raised pre"):
        assert HOSTILE in tab.texts(selector)[0]
    assert f"{name}/helper.py:2" in tab.texts(".source figcaption")[0]
    assert tab.texts("#output pre")[0] == HOSTILE + " red\\x1b]0;title\\x07 \ufffd\\x00 100%"


def test_a_thousand_ranks_share_two_rows(tab, tmp_path):
    folder = copy_of("format-1", tmp_path)
    widen(folder, 1024, like=lambda rank: int(rank == 700))
    for rank in range(1024):
        (folder / f"rank-{rank}.stdout.log").write_text(f"<&> é step of rank {rank}\n" * 1000)
    page = explained(folder)
    assert page.stat().st_size < 5_000_000
    tab.open(page)
    assert tab.texts("tbody th") == ["ranks 0-699 and 701-1023 1,023 ranks", "rank 700 culprit"]
    assert tab.texts("#waits .name") == ["ranks 0-699 and 701-1023", "rank 700"]
    assert tab.texts("#output summary b")[0] == "rank 700"
    assert len(tab.texts("#output pre")) == 1024
    assert tab.browser.execute_script("return document.body.scrollHeight") < 2800
