"""The plots agree with the model and the data."""

import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import mixtura
from mixtura.distribution.visualization import MixtureView
from mixtura.plotting import MIXTURE_PLOT_KINDS
from mixtura.plotting.style import get_color, get_marker
from tests.distribution.support import make_factor_mixture
from tests.support import add_missing_values, make_clusters, make_random_mixture


@pytest.fixture
def ax():
    return Figure().add_subplot()


def render_axes(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax


def project_fit(X, labels):
    """Return the two-dimensional view of a fit to `X` that starts from `labels`."""
    mixture = mixtura.fit(X, 3, init=labels).mixture
    return MixtureView.from_data(mixture._parameters, X).reduce_to_plane()


@pytest.mark.parametrize("kind", MIXTURE_PLOT_KINDS)
@pytest.mark.parametrize("d", [1, 2, 7])
def test_plot_draws_on_provided_axes(kind, d, ax):
    X = add_missing_values(make_clusters(300, d, 3, separation=8)[0], 0.05 if d > 1 else 0)
    frame = pd.DataFrame(X, columns=[rf"$\x{index}$" for index in range(d)]).assign(text="a")
    original_rc_params = dict(matplotlib.rcParams)
    fit = mixtura.fit(frame.drop(columns="text"), 3, noise=True, init="kmeans")
    assert render_axes(fit.plot(frame, kind, ax=ax)) is ax
    assert r"$\x" in (ax.child_axes or [ax])[-1].get_xlabel()
    assert dict(matplotlib.rcParams) == original_rc_params


def test_curve_areas_equal_weights_and_histogram_is_normalized(ax):
    mixture = make_random_mixture(1, 3)
    mixture.plot(mixture.sample(5000, 0).round(1), ax=ax)
    areas = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in ax.lines]
    np.testing.assert_allclose(areas, [1, *mixture.weights], atol=0.01)
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)
    assert np.diff(edges)[0] / 0.1 == pytest.approx(round(np.diff(edges)[0] / 0.1))


def make_log_t_mixture(d):
    base = make_random_mixture(d, 3)
    transforms = ["log", "arcsinh:5", "power:0.5"][:d]
    return mixtura.Mixture(
        base.weights, base.means, base.covariances, transforms=transforms, degrees_of_freedom=5
    )


@pytest.mark.parametrize("kind", MIXTURE_PLOT_KINDS)
@pytest.mark.parametrize("d", [1, 2, 3])
def test_plot_draws_transformed_t_mixture_with_missing_values(kind, d, ax):
    mixture = make_log_t_mixture(d)
    render_axes(mixture.plot(add_missing_values(mixture.sample(200, 0), 0.1), kind, ax=ax))


def test_transformed_t_plot_is_in_original_units(ax):
    mixture = mixtura.Mixture([1], [[3, 1]], [[1, 2]], transforms={0: "log"}, degrees_of_freedom=3)
    X = mixture.sample(5000, 0)
    mixture.plot(X, ax=ax)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")
    np.testing.assert_allclose(ax.collections[0].get_offsets(), X)
    is_inside = matplotlib.path.Path(ax.lines[0].get_xydata()).contains_points(X)
    assert is_inside.mean() == pytest.approx(0.95, abs=0.01)


def test_density_plot_of_a_transformed_column_is_the_pdf(ax):
    mixture = make_log_t_mixture(1)
    x, density = mixture.plot(kind="density", ax=ax).lines[0].get_data()
    np.testing.assert_allclose(density, mixture.pdf(x))


def test_censored_values_are_drawn_at_their_limit(ax):
    mixture = mixtura.Mixture([1], [[0, 0]], [[1, 1]], censoring={0: (-1, None)})
    X = mixture.sample(100, 0)
    offsets = mixture.plot(X, ax=ax).collections[0].get_offsets()
    np.testing.assert_allclose(offsets, X.clip([-1, -np.inf]))


def test_ellipse_contains_95_percent_and_matches_cluster_color(ax):
    mixture = make_random_mixture(2, 3, separation=30)
    mixture.plot(mixture.sample(6000, 0), ax=ax)
    for j, (line, points) in enumerate(zip(ax.lines, ax.collections, strict=True)):
        is_inside = line.get_path().contains_points(points.get_offsets())
        assert is_inside.mean() == pytest.approx(0.95, abs=0.02)
        assert to_hex(line.get_color()) == to_hex(points.get_facecolor()[0]) == get_color(j).lower()
    assert len({(get_color(j), get_marker(j)) for j in range(-1, 50)}) == 51


def test_projection_separates_clusters_and_is_scale_invariant():
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    X = rng.normal(size=(900, 9)) + 9 * np.eye(9)[labels + 4]
    view = project_fit(X, labels)
    rescaled_view = project_fit(X * 10.0 ** np.arange(-4, 5) + 7, labels)
    projected_mixture = mixtura.Mixture(**view.mixture.to_arguments())
    assert (projected_mixture.predict(view.rows) == labels).all()
    np.testing.assert_allclose(view.rows, rescaled_view.rows, atol=1e-5)


def test_subsample_of_large_data_includes_rare_cluster(ax):
    mixture = mixtura.Mixture([0.9998, 0.0002], [[0, 0], [9, 9]], np.ones((2, 2)))
    mixture.plot(mixture.sample(1_000_000, 0), ax=ax)
    common_count, rare_count = (len(points.get_offsets()) for points in ax.collections)
    assert common_count < 12_000
    assert rare_count > 20


def test_score_plots_match_selection_table():
    selection = mixtura.select(
        make_clusters(300, 2, 3, separation=12)[0], range(1, 6), covariance=["EII", "full"]
    )
    table = pd.DataFrame(selection.table)
    axes = Figure().subplots(4)
    for ax, kind in zip(axes, [None, "aic", "elbow", "history"], strict=True):
        assert selection.plot(kind=kind, ax=ax) is ax
    for ax, column in zip(axes, ["bic", "aic"], strict=False):
        actual = np.concatenate([line.get_ydata() for line in ax.lines])
        assert actual.tolist() == table[column].tolist()
    assert axes[0].collections[0].get_offsets().tolist() == [[3, selection.best.bic]]
    assert axes[2].collections[0].get_offsets()[0, 0] == selection.elbow
    assert axes[3].lines[0].get_ydata()[-1] == pytest.approx(selection.best.log_likelihood)


def test_plot_accepts_constant_column_and_no_data():
    X = np.c_[make_clusters(200, 2, 2, separation=9)[0], np.ones(200)]
    fit = mixtura.fit(X, 2)
    for data, kind, columns in [
        (X, "pairs", None),
        (X, "density", [0, 2]),
        (X, "clusters", 2),
        (None, "clusters", None),
    ]:
        render_axes(fit.plot(data, kind, columns=columns, ax=Figure().add_subplot()))
    assert fit.plot(X, ax=Figure().add_subplot()).get_ylabel() == "column 1"
    with pytest.raises(ValueError, match="Pass kind='history'"):
        fit.plot("history")


def test_notebook_html_escapes_column_names():
    frame = pd.DataFrame(make_clusters(90, 2, 2, separation=9)[0], columns=["<script>", "a&b"])
    selection = mixtura.select(frame, [1, 2], covariance="full")
    for result in selection, selection.best, selection.best.mixture:
        page = result._repr_html_()
        assert "<th>&lt;script&gt;</th><th>a&amp;b</th>" in page
        assert f"<td>{selection.best.mixture.weights[0]:#.3g}</td>" in page


def test_contours_exclude_noise_box(ax):
    rng = np.random.default_rng(0)
    X = np.r_[rng.normal(size=(200, 2)), rng.uniform(-9, 9, (60, 2))]
    mixture = mixtura.fit(X, 1, covariance="spherical", noise=True).mixture
    collections = mixture.plot(X, "density", ax=ax).collections
    contours = next(collection for collection in collections if hasattr(collection, "levels"))
    outermost = contours.get_paths()[0]
    squared_distances = (
        np.square(outermost.vertices - mixture.means[0]).sum(axis=1) / mixture.variances[0, 0]
    )
    np.testing.assert_allclose(squared_distances, -2 * np.log(0.01), rtol=0.05)


@pytest.mark.parametrize("kind", MIXTURE_PLOT_KINDS)
@pytest.mark.parametrize("d", [1, 2, 20_000])
def test_plot_of_factor_model_needs_no_full_covariances(kind, d, ax):
    mixture = make_factor_mixture(d=d)
    assert render_axes(mixture.plot(mixture.sample(20, seed=0), kind, ax=ax)) is ax
