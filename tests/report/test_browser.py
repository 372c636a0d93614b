"""The report's page in Chromium and Firefox."""

import io
import re
import shutil
import struct
from contextlib import contextmanager
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival, cross_validate
from hostfactor.bundled import influenza
from hostfactor.interpretation import find_networks
from hostfactor.report import make_report

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect

EXECUTABLES = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox", "firefox-esr")}
LAUNCH_OPTIONS = {"chromium": {"args": ["--disable-background-networking"]}, "firefox": {"channel": "moz-firefox"}}
OUTCOME = "<u>state"
SICK = "<b>sick</b>"
WELL = "{{ 7*7 }}"
PHONE_WIDTH = 360
# The size of A4 paper without its margins, in pixels.
PRINTABLE_WIDTH = 186 / 25.4 * 96
PRINTABLE_HEIGHT = 269 / 25.4 * 96


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request):
    name = request.param
    executable = next(filter(None, map(shutil.which, EXECUTABLES[name])), None)
    if executable is None:
        pytest.skip(f"{name} is not on PATH")
    with playwright.sync_playwright() as driver:
        instance = getattr(driver, name).launch(executable_path=executable, **LAUNCH_OPTIONS[name])
        try:
            instance.new_page().close()
        except playwright.Error as error:
            if "unknown command" not in error.message:
                raise
            pytest.skip(f"this {name} is too old for this Playwright; requirements.lock has one that supports ESR")
        yield instance


@contextmanager
def open_page(browser, path, width=1280):
    """Open a report, and assert that it raises no error or dialog and makes no network request."""
    page = browser.new_page(viewport={"width": width, "height": 720})
    unexpected_events = []

    def record_network_request(request):
        if not request.url.startswith(("file:", "blob:", "data:")):
            unexpected_events.append(request.url)

    page.on("request", record_network_request)
    for event_type in ("console", "pageerror", "dialog"):
        page.on(event_type, lambda event: unexpected_events.append(event))
    page.set_default_timeout(15_000)
    page.goto(path.as_uri())
    yield page
    page.close()
    assert unexpected_events == []


@pytest.fixture
def fresh_page(browser, markup_study):
    with open_page(browser, markup_study.output_directory / "report.html") as page:
        yield page


@pytest.fixture(scope="module")
def page(browser, markup_study):
    """Render the charts once, for the tests that leave the tables unfiltered and the layout unchanged."""
    with open_page(browser, markup_study.output_directory / "report.html") as page:
        wait_for_charts(page)
        yield page


@pytest.fixture(scope="module")
def phone_page(browser, markup_study):
    """Render every chart, also those of the collapsed sections, at the width of a phone."""
    with open_page(browser, markup_study.output_directory / "report.html", PHONE_WIDTH) as page:
        wait_for_charts(page, expand_sections=True)
        yield page


@pytest.fixture(scope="module")
def multiview_report(browser, cohort, tmp_path_factory):
    """Open the report of four outcomes, with a second view of mutations."""
    rng = np.random.default_rng(0)
    y = pd.DataFrame({f"status {index}": cohort.y for index in range(4)})
    mutation_rates = np.where(cohort.y == "sick", 0.6, 0.2)[:, None]
    is_mutated = rng.random((120, 4)) < mutation_rates
    mutations = pd.DataFrame(is_mutated.astype(int), index=cohort.X.index, columns=["TP53", "ATM", "KRAS", "G7"])
    X = {"rna": cohort.X, "mutations": mutations}
    path = tmp_path_factory.mktemp("multiview") / "report.html"
    make_report(FactorClassifier().fit(X, y), X, y).save(path)
    with open_page(browser, path) as page:
        yield SimpleNamespace(page=page, mutations=mutations)


def wait_for_charts(page, expand_sections=False):
    if expand_sections:
        page.evaluate("document.querySelectorAll('details').forEach(section => section.open = true)")
    page.evaluate("renderVisibleContent()")
    page.wait_for_selector("body[aria-busy=false]", state="attached")


def get_column_texts(table, column_number):
    return table.locator(f"td:nth-child({column_number})").all_inner_texts()


def open_first_gene_table(page):
    page.evaluate("location.hash = 'factor_1'")
    return page.locator(".table", has_text="Genes of network 1")


def search_genes(page, text):
    search_input = page.get_by_label("Find genes")
    search_input.fill(text)
    search_input.press("Enter")
    return page.locator("#search-results")


def read_result(study, file_name):
    return pd.read_csv(study.output_directory / file_name, sep="\t")


def read_first_edges(study):
    return read_result(study, "edges.tsv").query("source == 'factor_1'")


def capture_download(page, button):
    """Click `button`, and return the name and the bytes of the file that it downloads."""
    page.evaluate("""() => {
        const createObjectURL = URL.createObjectURL;
        URL.createObjectURL = (blob) => {
            window.downloadedBlob = blob;
            return createObjectURL(blob);
        };
        window.downloadedName = new Promise((resolve) => {
            HTMLAnchorElement.prototype.click = function () { resolve(this.download); };
        });
    }""")
    button.click()
    name, byte_list = page.evaluate(
        "async () => [await downloadedName, [...new Uint8Array(await downloadedBlob.arrayBuffer())].join()]"
    )
    return name, bytes(map(int, byte_list.split(",")))


@pytest.mark.slow
def test_link_expands_its_section_and_sorting_and_filtering_cover_all_rows(fresh_page, markup_study):
    page = fresh_page
    edges = read_first_edges(markup_study)
    expect(page.locator("#factor_1 table").first).to_be_hidden()
    table = open_first_gene_table(page)
    for expected in (edges["effect"].nlargest(10), edges["effect"].nsmallest(10)):
        table.get_by_role("button", name="effect").click()
        assert list(map(float, get_column_texts(table, 3))) == pytest.approx(expected.tolist(), abs=0.006)
    table.get_by_role("button", name="Show more").press("Enter")
    assert len(get_column_texts(table, 1)) == min(len(edges), 110)
    assert table.evaluate("table => table.contains(document.activeElement)")
    table.get_by_role("searchbox").fill("g12")
    assert sorted(get_column_texts(table, 1)) == sorted(gene for gene in edges["target"] if "G12" in gene) != []


def test_search_accepts_a_gene_or_a_pasted_list(page, markup_study):
    expression = pd.read_csv(markup_study.expression_path, sep="\t", index_col=0)
    metadata = pd.read_csv(markup_study.metadata_path, sep="\t", index_col=0)
    gene = read_first_edges(markup_study)["target"].iloc[0]
    results = search_genes(page, gene.lower())
    expect(results.locator("svg")).to_have_count(1)
    expect(results.locator("a[href='#factor_1']").first).to_be_visible()
    row = dict(zip(results.locator("th").all_inner_texts(), results.locator("td").all_inner_texts(), strict=True))
    for label, mean in expression.loc[gene].groupby(metadata[OUTCOME]).mean().items():
        assert float(row[f"mean in {OUTCOME}: {label}"]) == pytest.approx(mean, abs=0.01)
    weight = read_result(markup_study, "signature.tsv").query("gene == @gene")["weight"].iloc[0]
    expected_weight = weight * expression.loc[gene].std()
    assert float(row[f"weight in {OUTCOME} ({SICK})"]) == pytest.approx(expected_weight, rel=0.1, abs=1e-4)

    search_genes(page, f'G390, G391;G392\n"G393"\tnonsense\n{markup_study.markup_gene}')
    expect(results).to_contain_text("nonsense is not in the data")
    assert get_column_texts(results, 1) == ["G390", "G391", "G392", "G393", markup_study.markup_gene]
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_search_covers_every_view_and_reports_discrete_values_untransformed(multiview_report, cohort):
    results = search_genes(multiview_report.page, "tp53 G7")
    mutation_rate = multiview_report.mutations["TP53"][cohort.y == "sick"].mean()
    expect(results).to_contain_text(f"its mean value is {round(mutation_rate, 2)} for “sick”")
    assert get_column_texts(results, 1) == ["mutations:TP53", "G7", "mutations:G7"]


@pytest.mark.slow
def test_table_with_many_columns_prints_in_at_most_nine_lines_per_row(multiview_report):
    page = multiview_report.page
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    box = page.locator("#sample-table table").bounding_box()
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    line_height = 16.5
    assert box["width"] <= PRINTABLE_WIDTH
    assert box["height"] < 10 * 9 * line_height


def test_confusion_matrix_cells_and_points_filter_the_sample_table(page, markup_study):
    table = page.locator("#sample-table")
    predictions = read_result(markup_study, "predictions.tsv")
    misclassified = predictions[(predictions[f"true({OUTCOME})"] == SICK) & (predictions[OUTCOME] == WELL)]
    cell = page.locator("figure", has_text="Confusion").locator(".mark-rect.role-mark path").nth(1)
    cell.hover()
    expect(page.locator("#tooltip")).to_contain_text(f"samples: {len(misclassified)}")
    cell.click()
    assert get_column_texts(table, 1) == [sample.lstrip("'") for sample in misclassified["sample"]] != []

    point = page.locator("figure", has_text="Predicted and observed").locator(".mark-symbol path").last
    point.hover()
    expect(page.locator("#tooltip")).to_contain_text("s119")
    point.click()
    assert get_column_texts(table, 1) == ["s119"]
    table.get_by_title("Show all rows").click()
    assert len(get_column_texts(table, 1)) == 10


def test_bar_tooltip_shows_the_value_of_the_bar(page, markup_study):
    variance = read_result(markup_study, "networks.tsv")["variance_explained"]
    page.locator("figure", has_text="Variance explained").locator(".mark-rect.role-mark path").last.hover()
    match = re.search(r"Network: (\d+)\nShare of the variance: ([\d.]+)%", page.locator("#tooltip").text_content())
    assert float(match[2]) == pytest.approx(100 * variance[int(match[1]) - 1], rel=0.01)


def test_charts_export_as_images_and_tables_as_text(page, markup_study):
    chart = page.locator("figure", has_text="Variance explained")
    name, svg = capture_download(page, chart.get_by_role("button", name="SVG"))
    assert name == "Variance_explained.svg"
    assert {"Variance explained", "leading", "Network"} <= set(ElementTree.fromstring(svg).itertext())
    _, png = capture_download(page, chart.get_by_role("button", name="PNG"))
    assert png.startswith(b"\x89PNG")
    (png_width,) = struct.unpack(">I", png[16:20])
    assert png_width > 1000

    _, tsv = capture_download(page, page.locator("#sample-table").get_by_role("button", name="Save"))
    exported = pd.read_csv(io.BytesIO(tsv), sep="\t")
    assert exported["sample"].tolist() == read_result(markup_study, "predictions.tsv")["sample"].tolist()
    assert exported["sample"][0] == "'=A1"

    page.evaluate("() => { navigator.clipboard.writeText = async (text) => { window.copiedText = text; }; }")
    open_first_gene_table(page).get_by_role("button", name="Copy genes").click()
    assert set(page.evaluate("copiedText").splitlines()) == set(read_first_edges(markup_study)["target"])


@pytest.mark.slow
def test_print_layout_has_the_expanded_sections_and_states_that_a_table_is_incomplete(fresh_page):
    page = fresh_page
    table = page.locator("#sample-table")
    collapsed_sections = page.locator("details:not([open]):visible")
    collapsed_count = collapsed_sections.count()
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert collapsed_sections.count() == collapsed_count > 0
    note = collapsed_sections.first.locator("summary").first.evaluate(
        "title => getComputedStyle(title, '::after').content"
    )
    assert "Not printed" in note
    assert page.locator("figure:visible").count() == page.locator("figure:visible svg").count() > 10
    max_right = page.locator("svg:visible, table:visible").evaluate_all(
        "elements => Math.max(...elements.map(element => element.getBoundingClientRect().right))"
    )
    assert max_right <= PRINTABLE_WIDTH
    expect(table.locator(".row-count")).to_have_text("Shortened to the first 10 of 120 rows.")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("nav").is_visible()

    table.get_by_role("searchbox").fill("s11")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(table.locator(".row-count")).to_be_visible()
    expect(table.locator(".row-count")).to_have_text("Filtered by “s11”: 11 of 120 rows.")
    assert len(get_column_texts(table, 1)) == 11


def test_wrong_calls_are_filtered_by_keyboard(page, markup_study):
    predictions = read_result(markup_study, "predictions.tsv")
    wrong_ids = predictions["sample"][predictions[f"true({OUTCOME})"] != predictions[OUTCOME]].str.lstrip("'").tolist()
    table = page.locator("#sample-table")
    table.get_by_role("searchbox").focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(table.get_by_role("button", name=f"Wrong calls ({len(wrong_ids)})")).to_have_attribute(
        "aria-pressed", "true"
    )
    assert get_column_texts(table, 1) == wrong_ids != []
    page.keyboard.press("Space")
    assert len(get_column_texts(table, 1)) == 10


def test_driver_links_to_the_card_of_its_network(page):
    link = page.locator("#sample-table td a").first
    number = link.inner_text().removeprefix("network ")
    link.click()
    expect(page.locator(f"#factor_{number} figure").first).to_be_in_viewport()


def test_markup_in_names_is_escaped(phone_page, markup_study):
    page = phone_page
    for filter_input in page.locator("#networks input:visible").all():
        filter_input.fill("<")
    assert page.locator("img, em, u, i, svg b, li b:text('sick')").count() == 0
    assert {markup_study.markup_gene, "<em>term</em>"} <= set(page.locator("td").all_inner_texts())
    assert f"{OUTCOME} ({SICK} or {WELL}) is predicted" in page.inner_text("#summary")
    assert SICK in page.locator("svg text").all_text_contents()
    assert page.title() == f"x: {OUTCOME} and =dose · hostfactor"


def test_no_text_overflows_or_is_smaller_than_11_pixels_on_a_phone(phone_page):
    assert_text_is_legible(phone_page, PHONE_WIDTH)


@pytest.mark.slow
def test_no_text_overflows_or_is_smaller_than_11_pixels_on_a_laptop(fresh_page):
    wait_for_charts(fresh_page, expand_sections=True)
    assert_text_is_legible(fresh_page, 1280)


def assert_text_is_legible(page, width):
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    list_illegible_texts = """texts => texts.filter(text => {
        const inner = text.getBoundingClientRect();
        const outer = text.ownerSVGElement.getBoundingClientRect();
        const isClipped =
            inner.left < outer.left - 2 || inner.right > outer.right + 2 || inner.bottom > outer.bottom + 2;
        const { a, b } = text.getScreenCTM();
        return isClipped || parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b) < 11;
    }).map(text => text.textContent)"""
    assert page.locator("svg text").count() > 200
    assert page.locator("svg text").evaluate_all(list_illegible_texts) == []
    min_font_size = page.locator("body *:visible").evaluate_all(
        "elements => Math.min(...elements.map(element => parseFloat(getComputedStyle(element).fontSize)))"
    )
    assert min_font_size >= 11


@pytest.mark.slow
def test_survival_report_renders_without_console_messages(browser, cohort, tmp_path):
    event_times = np.random.default_rng(0).exponential(np.exp(-cohort.level / 3))
    y = pd.DataFrame({"time": np.minimum(event_times, 2), "event": event_times < 2}, index=cohort.X.index)
    validation = cross_validate(FactorSurvival(), cohort.X, y, n_folds=2, jobs=1)
    make_report(FactorSurvival().fit(cohort.X, y), cohort.X, y, validation=validation).save(tmp_path / "report.html")
    with open_page(browser, tmp_path / "report.html") as page:
        wait_for_charts(page, expand_sections=True)
        expect(page.locator("figure", has_text="Risk groups").locator(".mark-line path")).to_have_count(3)
        expect(page.locator("figure", has_text="Risk groups").locator("svg")).to_contain_text("log-rank p")


@pytest.mark.slow
def test_truncated_label_has_a_tooltip_and_is_whole_in_the_saved_chart(browser, markup_study):
    with open_page(browser, markup_study.output_directory / "report.html", width=280) as page:
        wait_for_charts(page)
        label = page.locator("svg text", has_text="…").first
        label.hover()
        prefix = label.text_content().removesuffix("…")
        expect(page.locator("#tooltip")).to_have_text(re.compile(f"^{re.escape(prefix)}[^…]+$"))
        figure = page.locator("figure", has=label).first
        _, svg = capture_download(page, figure.get_by_role("button", name="SVG"))
        assert "…" not in svg.decode()


def test_dark_theme_applies_to_charts(page):
    if page.context.browser.browser_type.name == "firefox":
        pytest.skip("Firefox cannot emulate a color scheme")
    page.emulate_media(color_scheme="dark")
    background_color = page.evaluate("getComputedStyle(document.body).backgroundColor")
    text_color = page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")
    page.emulate_media(color_scheme="light")
    assert max(map(int, re.findall(r"\d+", background_color))) < 60
    assert min(map(int, re.findall(r"\d+", text_color))) > 200


@pytest.fixture(scope="module")
def named_study(cohort, tmp_path_factory):
    """Save the report of real gene names, with a view of proteins that 40 samples lack, and two redundant terms."""
    directory = tmp_path_factory.mktemp("named")
    members = np.argsort(-cohort.loadings[2])[:14]
    symbols = [symbol for symbol in influenza()[0].columns if symbol not in ("DDX58", "RIGI")][: cohort.X.shape[1]]
    symbols[members[0]] = "DDX58"
    rna = cohort.X.set_axis(symbols, axis=1)
    protein_names = ["ER-alpha", "hsa-mir-21", *(f"P{index}" for index in range(28))]
    noise = np.random.default_rng(0).normal(0, 0.3, (80, 30))
    X = {"rna": rna, "protein": (cohort.X.iloc[:80, :30] + noise).set_axis(protein_names, axis=1)}
    terms = {"sensing by RIGI": members, "defense by RIGI": members[:13]}
    lines = ["\t".join([f"T{index}", name, *rna.columns[genes]]) for index, (name, genes) in enumerate(terms.items())]
    (directory / "sets.gmt").write_text("\n".join(lines))
    model = FactorClassifier(atlas=None).fit(X, cohort.y)
    networks = find_networks(model, gene_sets=directory / "sets.gmt")
    make_report(model, X, cohort.y, networks=networks).save(directory / "report.html")
    with pytest.warns(UserWarning, match="lack the view"):
        scores = model.transform(X)
    return SimpleNamespace(path=directory / "report.html", networks=networks, X=X, scores=scores)


@pytest.fixture(scope="module")
def named_page(browser, named_study):
    with open_page(browser, named_study.path) as page:
        yield page


@pytest.mark.slow
def test_search_finds_variants_aliases_near_names_and_folded_terms(named_page, named_study):
    for query, symbol in {"ER alpha": "protein:ER-alpha", "miR-21": "protein:hsa-mir-21", "RIGI": "DDX58"}.items():
        expect(search_genes(named_page, query)).to_contain_text(f"{query} is read as {symbol}.")

    results = search_genes(named_page, "DXD58")
    results.get_by_role("button", name="DDX58").press("Enter")
    expect(results).to_contain_text("DDX58 is in network")
    correlations = np.corrcoef(named_study.X["rna"]["DDX58"], named_study.scores.T)[0, 1:]
    expect(results).to_contain_text(f"(r = {max(correlations, key=abs):.2f})")

    folded_term = named_study.networks.terms.query("folded_into != ''").iloc[0]
    results = search_genes(named_page, folded_term["name"].upper())
    expect(results.locator("td").first).to_have_text(folded_term["name"])
    expect(results).not_to_contain_text("is read as")
    expect(results.locator(f"a[href='#{folded_term['factor']}']")).to_be_visible()


@pytest.mark.slow
def test_gene_chart_counts_only_the_measured_samples(named_page, cohort):
    results = search_genes(named_page, "ER-alpha")
    for label, count in cohort.y[:80].value_counts().items():
        expect(results.locator("svg")).to_contain_text(f"{label} ({count})")
    expect(named_page.locator("#samples figure")).to_contain_text("not measured")


@pytest.mark.slow
def test_table_of_shared_and_private_networks_sorts_by_view(named_page, named_study):
    table = named_page.locator(".table", has_text="Shared and private networks")
    table.get_by_role("button", name="% of protein").click()
    expected = 100 * named_study.networks.summary["variance:protein"].sort_values(ascending=False)[:10]
    assert list(map(float, get_column_texts(table, 5))) == pytest.approx(expected.tolist(), abs=0.06)
    assert set(get_column_texts(table, 2)) <= {"shared", "private"}


@pytest.mark.slow
def test_large_labels_and_small_effects_are_not_rounded_away(browser, cohort, tmp_path):
    X = cohort.X / 1000
    y = (3000 + 100 * cohort.level).rename("weight")
    report = make_report(FactorRegressor(scale="log").fit(X, y), X, y)
    report.save(tmp_path / "report.html")
    gene = report.data.networks.genes.query("direction == 'up'").iloc[0]
    with open_page(browser, tmp_path / "report.html") as page:
        table = page.locator("#sample-table")
        assert get_column_texts(table, 2) == [f"{value:.0f}" for value in y[:10]]
        expect(search_genes(page, gene["gene"])).to_contain_text(f"{report.data.network_labels[0]} (up)")
        page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
        table.get_by_role("button", name="Copy").click()
        expect(table).to_contain_text("Not allowed")


@pytest.mark.slow
def test_formula_of_a_panel_is_copied(browser, cohort, tmp_path):
    path = tmp_path / "report.html"
    make_report(FactorClassifier(panel_size=5).fit(cohort.X, cohort.y), cohort.X, cohort.y).save(path)
    with open_page(browser, path) as page:
        page.evaluate("() => { navigator.clipboard.writeText = async (text) => { window.copiedText = text; }; }")
        page.locator("#formula").get_by_role("button", name="Copy").click()
        assert page.evaluate("copiedText").endswith("call = sick if the probability is at least 0.5, else well")


@pytest.mark.slow
def test_demo_prints_to_about_ten_pages_without_a_divisible_chart(browser, demo_study):
    if browser.browser_type.name == "firefox":
        pytest.skip("Firefox cannot print to a PDF")
    page = browser.new_page()
    page.goto((demo_study.directory / "report.html").as_uri())
    n_pages = len(re.findall(rb"/Type\s*/Page\b", page.pdf(format="A4")))
    assert 5 <= n_pages <= 12
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    # An inline block that is lower than a page is never divided, and it contains the chart's title.
    for figure in page.locator("figure:visible").all():
        assert figure.evaluate("figure => getComputedStyle(figure).display") == "inline-block"
        assert figure.bounding_box()["height"] < PRINTABLE_HEIGHT
    page.close()
