"""The built site and the viewer, in headless Chromium with all network requests blocked."""

import os
import shutil
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import numpy as np
import PIL.Image
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from voxbook import Grid, Image, Viewer, register, save_report
from voxbook.jobs.pair import Job, Settings
from voxbook.jobs.summary import Outcome, save_summary

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def require_resource(value, reason):
    """Return `value` if it is truthy. Otherwise skip the test, or fail it if the variable CI is set."""
    return value or (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    programs = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    program = require_resource(next(programs, None), "Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test on a request for anything but an existing file, or on an error in the project's scripts."""
    context, errors = browser.new_context(offline=True), []
    context.route(lambda url: url.startswith(("http", "ws")), lambda route: route.abort())
    page = context.new_page()
    page.on("requestfailed", lambda request: "ABORTED" in request.failure or errors.append(request.url))
    page.on(
        "pageerror", lambda error: "THEBE_JS_URL" in error.message or errors.append(error.message)
    )  # from the theme
    yield page
    context.close()
    assert not errors


@pytest.fixture(scope="module")
def site(fixtures):
    directory = fixtures.parent / "_build/html"
    require_resource(directory.exists(), "the book is not built: python run.py book")
    return directory


def capture_canvas(frame, index=0):
    expect(frame.locator("#viewer")).to_have_attribute("aria-busy", "false")
    url = frame.locator("canvas").nth(index).evaluate("canvas => canvas.toDataURL()")
    return np.asarray(PIL.Image.open(BytesIO(b64decode(url.split(",")[1]))).convert("RGB"), float)


def test_every_page_renders_formulas_images_and_numbers(page, site):
    pages = [*site.glob("docs/*.html"), *site.glob("notebooks/*/*.html")]
    assert len(pages) > 20
    for path in pages:
        page.goto(path.as_uri())
        article = page.locator("article.bd-article")
        expect(article.locator(".math:not(:has(mjx-container))")).to_have_count(0)
        assert not article.locator("mjx-merror, .stderr, .problematic").count(), path.name
        assert article.locator("img").evaluate_all("images => images.every(image => image.naturalWidth)"), path.name
        assert path.stem in ("extending", "reference") or "{glue" not in article.inner_text()
        for link in article.locator("a.internal").evaluate_all("links => links.map(link => link.href)"):
            assert os.path.exists(url2pathname(unquote(urlsplit(link).path))), link  # noqa: PTH110


def test_index_lists_every_card_and_links_verdicts(page, site):
    page.goto((site / "docs/index.html").as_uri())
    table = page.locator("table", has_text="Card and prediction")
    for number in range(1, 11):
        expect(table).to_contain_text(f"Card {number}.")
    link = table.locator("tr", has_text="In 2D, SSC-12").get_by_role("link")
    verdict = link.inner_text()
    link.click()
    expect(page.locator("article.bd-article")).to_contain_text(f"Verdict: {verdict}. In 2D, SSC-12")


def test_every_viewer_control_changes_the_image(page, site):
    page.goto((site / "notebooks/registration/scans.html").as_uri())
    frame = page.locator("iframe[title='Slice viewer']")
    frame.scroll_into_view_if_needed()  # the browser does not render an off-screen frame
    viewer = frame.content_frame
    screenshots = [capture_canvas(viewer)]
    for action in (
        lambda: viewer.get_by_label("Registered").uncheck(),
        lambda: viewer.locator("[name=mode]").select_option("Checkerboard"),
        lambda: viewer.locator("[name=mode]").select_option("Difference"),
        lambda: viewer.locator("[name=mode]").select_option("Blend"),
        lambda: viewer.locator("[name=blend]").fill("1"),
        lambda: viewer.locator("[name=window]").fill("0.5"),
        lambda: viewer.locator("[name=level]").fill("0.3"),
        lambda: viewer.get_by_label("Axial slice").fill("9"),
        lambda: viewer.locator("canvas").first.press("PageUp"),
        lambda: viewer.locator("canvas").nth(1).click(position={"x": 90, "y": 70}),
        lambda: viewer.locator("[name=overlay]").select_option("Jacobian"),
    ):
        action()
        screenshots.append(capture_canvas(viewer))
        assert all(np.abs(screenshots[-1] - previous).mean() > 0.2 for previous in screenshots[:-1])


def test_viewer_shows_the_alignment(page, cases, tmp_path):
    case = cases["rotation"]
    Viewer(register(case.fixed, case.clean_moving)).save(tmp_path / "viewer.html")
    page.goto((tmp_path / "viewer.html").as_uri())
    page.locator("[name=mode]").select_option("Blend")
    head_masks = []
    for blend, registered in ("0", True), ("1", True), ("1", False):
        page.locator("[name=blend]").fill(blend)
        page.get_by_label("Registered").set_checked(registered)
        head_masks.append(capture_canvas(page)[..., 0] > 45)
    fixed, after, before = head_masks
    assert (fixed != after).mean() < 0.6 * (fixed != before).mean()


def test_viewer_is_upright_whatever_the_axis_order(page, tmp_path):
    """The bright octant is left, anterior and superior."""
    grid = Grid.of((20, 24, 28), 2.0, direction=[[0, 0, -1], [1, 0, 0], [0, -1, 0]])
    is_bright = ((grid.points() - torch.from_numpy(grid.centre)) * torch.tensor([1, -1, 1]) > -6).all(-1)
    image = Image(is_bright.float(), grid)
    Viewer(register(image, image, "rigid", initial=np.eye(4))).save(tmp_path / "viewer.html")
    page.goto((tmp_path / "viewer.html").as_uri())
    page.locator("[name=mode]").select_option("Fixed")
    for index, expected in enumerate([(-1, 1), (-1, 1), (-1, -1)]):
        offsets = np.argwhere(capture_canvas(page, index).min(-1) > 200).mean(0) - 256
        assert tuple(np.sign(offsets)) == expected and np.abs(offsets).min() > 30


def test_report_overlays_fit_a_phone_and_a_failure_prints_in_red(page, cases, tmp_path):
    case = cases["free-form"]
    labels = {"fixed_labels": Image(case.head, case.fixed.grid)}
    result = replace(register(case.fixed, case.moving, "bspline"), agreement=0.0, diagnosis="A cause.")
    result.quality_map.data[:20] = 0
    save_report(result, tmp_path / "report.html", **labels)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    plain = capture_canvas(page)
    for overlay in "Grid", "Labels", "Quality", "Jacobian":
        page.locator("[name=overlay]").select_option(overlay)
        assert np.abs(capture_canvas(page) - plain).mean() > 0.2
    expect(page.locator(".legend")).to_contain_text("The values shown range from 0.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("canvas").bounding_box()["width"] > 340
    page.emulate_media(media="print")
    expect(page.get_by_role("alert")).to_contain_text("A cause.")
    expect(page.get_by_role("alert")).to_have_css("color", "rgb(176, 0, 0)")


def test_cohort_page_marks_outliers_and_sorts_and_filters_2000_pairs(page, rng, tmp_path):
    def create_outcome(line, similarity):
        record = {"failed": False, "converged": True, "model": "rigid", "similarity_before": 0.3, "seconds": 1}
        record |= {"similarity_after": similarity, "agreement": 0.5, "min_jacobian": 1}
        job = Job({}, Settings(report=False), tmp_path / f"pair-{line}")
        return Outcome(SimpleNamespace(id=f"pair-{line}", line=line, job=job), record)

    similarities = [*rng.uniform(0.7, 0.8, 1999).tolist(), 0.5]
    save_summary([create_outcome(*pair) for pair in enumerate(similarities)], tmp_path)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "index.html").as_uri())
    shown = page.locator("article:not([hidden]) h2")
    expect(shown.first).to_have_text("pair-1999")
    page.locator("[name=order]").select_option("similarity")
    page.locator("[name=isReversed]").check()
    expect(shown.first).to_have_text(f"pair-{np.argmax(similarities)}")
    page.locator("[name=query]").fill("PAIR-199")
    expect(shown).to_have_count(11)
    page.locator("[name=status]").select_option("outlier")
    expect(shown).to_have_text(["pair-1999"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
