"""The empirically tuned constants of the search, grouped by stage.

Gains, losses and tolerances are in nats, summed over rows. "Flops" are multiply-adds. As elsewhere,
n is the row count, k the component count and p a parameter count.
"""

# Initialization

INITIAL_NOISE_FRACTION = 0.05  # noise weight of an initialization that does not specify one
NEGLIGIBLE_NOISE_DIVISOR = 10  # A noise weight under MIN_NOISE_FRACTION / this counts as 0.
# Limits of EM for one Gaussian with missing values: two for the baseline of a split or merge, and
# one for a final estimate.
SINGLE_GAUSSIAN_MAX_ITER = 10
SINGLE_GAUSSIAN_TOLERANCE = 0.1
UNCONSTRAINED_GAUSSIAN_MAX_ITER = 100
COVARIANCE_JITTER = 1e-12  # fraction of each variance added to keep a covariance factorizable

# k-means

LLOYD_MAX_ITER = 20
LLOYD_TOLERANCE = 5e-4  # Lloyd's algorithm stops at a gain below this × one column's cost.
# In k-means++, an incomplete row has the weight (observed fraction) ** this.
SEEDING_COMPLETENESS_EXPONENT = 6

# Random initializations

MIN_ROWS_PER_COLUMN = 10  # required to estimate an orientation, for whitening or a tied fit
KURTOSIS_DIRECTION_ITERATIONS = 30  # of FastICA on all rows
TIED_FIT_MAX_ITER = 15  # of the EM run with a tied covariance that refines a k-means partition
TIED_FIT_TOLERANCE_PER_ROW = 1e-3
MAX_TIED_FIT_COUNT = 8  # of which the best initializes a run on few rows
# With a noise component, successive initializations cluster these fractions of the rows.
INLIER_FRACTIONS = (0.85, 0.55, 0.97, 0.3)
LANDMARK_COUNT = 200  # rows among which nearest neighbors are searched
NEIGHBOR_RANK = 5  # The distance to the landmark of this rank measures the local density.

# Ranking score

# A Gaussian whose variance is this multiple of step²/12 gains under 1e-8 nats per row from a grid.
NEGLIGIBLE_QUANTIZATION_RATIO = 12
NEGLIGIBLE_RESPONSIBILITY = 1e-4  # It adds under 0.001 nats to the entropy of a row.
SINGULAR_LOADING_FACTOR = 2  # A variance below this multiple of its loading counts as singular.
# A small component is spurious if the average variance exceeds its variance by this factor.
SPURIOUS_VARIANCE_RATIO = 25
MAX_UNPENALIZED_DESIGN_EFFECT = 2.0  # BIC's penalty already covers this multiple of the optimism.
# For m degenerate components, the penalty is per-component × (base count + m) + min(p, n / rows per
# parameter) + n / rows per nat.
SPURIOUS_COMPONENT_PENALTY = 5.0
DEGENERACY_BASE_COUNT = 3
DEGENERACY_ROWS_PER_PARAMETER = 2
DEGENERACY_ROWS_PER_NAT = 100
# The selection bias of a block of q columns is factor × q × min(q, maximum) / (rows − q).
SELECTION_BIAS_FACTOR = 3
MAX_SELECTION_BIAS_DIMENSION = 8
# The squared Mahalanobis distance of a far outlier is at least minimum + per-column × d.
MIN_OUTLIER_SQUARED_DISTANCE = 20.0
OUTLIER_SQUARED_DISTANCE_PER_COLUMN = 2

# Discrete and clipped columns

# Two components are one population below this distance in standard deviations, without any one
# discrete column. Adjacent slices of a uniform distribution are √12 apart.
MIN_POPULATION_SEPARATION = 3.4
SEPARATION_VARIANCE_FACTOR = 0.5  # of a level's latent variance, which is added for that distance
LEVEL_SPLIT_FRACTION = 0.25  # A pair differs mainly in a column if less of its distance² remains.
# The multiple of a marginal gain that is subtracted. It exceeds 1 because levels and limits also
# distort the dependence between columns.
MARGINAL_GAIN_FACTOR = 1.3
# The gain from that distortion alone is at most this × −R² ln(1 − R²) for each value at a pile.
CLIPPED_DEPENDENCE_FACTOR = 0.2

# Short runs, and the comparison of their scores

MIN_SCORE_GAIN = 0.2  # A smaller difference between two scores is a tie.
SIGNIFICANT_GAIN = 20  # A larger gain exceeds the estimation error, so such moves are combined.
SHORT_RUN_TOLERANCE_PER_PARAMETER = 0.005  # 1% of the sampling noise, p/2
SCORE_NOISE_FACTOR = 0.5  # Moves end at a gain below this × √p × the entropy per row.
MIN_SHORT_RUN_ITERATIONS = 6  # lower bound of the iteration limit of a short run on a sample
MAX_SHORT_RUN_ITERATIONS = 40

# The tests of a fit. Here p is the parameter count of one component.

# A component is redundant if its merge loses under SIGNIFICANT_GAIN / 2 + per-parameter × p, which
# overfitting can explain, plus per-row × n / k, which a slightly non-Gaussian cluster can.
REDUNDANT_LOSS_PER_PARAMETER = 1.5
REDUNDANT_LOSS_PER_ROW = 0.1
FLAT_RELATIVE_ENTROPY = 0.3  # Above this × n ln k, the entropy marks a flat likelihood.
MIN_CLUSTER_SEPARATION = 6.0  # standard deviations; the halves of a Gaussian are about 3 apart.
# A split test is significant above SIGNIFICANT_GAIN / 2 + this × d, which chance seldom reaches.
SPLIT_STATISTIC_PER_COLUMN = 0.8
MAX_GAIN_PER_STATISTIC = 25  # A split is assumed to gain at most this × its statistic.
SPLIT_DIRECTION_ITERATIONS = 10  # of FastICA on the rows of one component
NEIGHBORHOOD_CENTER_COUNT = 256  # It includes a row of a cluster with 1% of the rows 9 times in 10.
DITHER_VARIANCE_FACTOR = 3  # times step²/12: the noise that hides a grid from the split tests

# Split-and-merge moves

BISECTION_MAX_ITER = 6  # of EM on the rows of one component
BISECTION_TOLERANCE_PER_PARAMETER = 0.05  # of that EM
MAX_FAILED_MOVES = 2  # consecutive ones; also the insignificant bisections that are fitted
NOISE_CORE_FRACTION = 0.1  # of the noise rows, which initialize a component that is split from them
TRIM_FRACTION = 0.2  # of each component's rows, which a trimming move excludes

# Restarts

MIN_ROWS_PER_TESTED_PARAMETER = 10  # With fewer, the split tests can miss a cluster.
MAX_RESTART_COUNT = 6  # after a fit that fails its tests, or that they do not cover
MIN_MATCHING_RUNS = 3  # Restarts end once this many runs have reached the best score.

# Empirical Bayes prior

MAX_PRIOR_INFLATION = 0.1  # fraction of a cluster's variance, in any direction, that Ψ₀ may add
# The maximum scatter that β₀ may add, in rows. The small value allows for more distant clusters
# that appear later, because warm starts and streams keep the prior.
MAX_MEAN_TERM = 1e-6
MAX_WIDTH_RATIO = 1.5  # A prior is kept unless a variance exceeds its new estimate by this factor.
MIN_GROUP_ROWS = 5  # on average, in the partition that gives the initial prior
TIED_WIDENING_EXPONENT = 1.5  # A tied covariance's initial prior is scaled by groups ** (this / d).

# Float32

MIN_FLOAT32_VALUES = 2000  # On fewer values, the cost of an iteration does not depend on the dtype.
# The final run starts in float32 above this entropy per row and this cost of an iteration.
MIN_FLOAT32_ENTROPY = 0.5
MIN_FLOAT32_STEP_FLOPS = 3e6

# Subsampling

SAMPLE_FLOPS = 1e7  # budget of one pass, which sets the sample size within the next two bounds
MIN_SAMPLE_SIZE = 4_000
MAX_SAMPLE_SIZE = 16_000
# A sample has at least this many rows per component, and per stored row of each covariance.
SAMPLE_ROWS_PER_COMPONENT = 50
SAMPLE_ROWS_PER_STORED_ROW = 10
MIN_SUBSAMPLING_RATIO = 1.5  # of n to the sample size, up to which all rows are used
TAIL_FRACTION = 0.005  # of the rows, with the lowest densities, that form the tail stratum
EXTREME_ROW_COUNT = 100  # rows of lowest density, which are in every importance sample
BULK_ROWS_PER_TAIL_ROW = 2  # in an importance sample
RARE_WEIGHT_DIVISOR = 10  # A rare component has under TAIL_FRACTION and the largest weight / this.
# The capped weights must sum to at least
# cap × min(multiple × k × rows per covariance, fraction × n).
WEIGHT_CAP_ROW_MULTIPLE = 10
MAX_WEIGHT_CAP_ROW_FRACTION = 0.25
MIN_RETAINED_WEIGHT_FRACTION = 0.05  # under a cap, so that negligible rows stay negligible

# Refinement on large data

SAMPLE_GROWTH_FACTOR = 6  # of each sample over the previous one
MIN_ROWS_PER_PARAMETER = 30  # in the smallest of those samples
MAX_ROWS_FOR_MOVES = 2**18  # Moves allocate arrays with an entry for each row.
# The search restarts if EM on the importance sample gains more than per-parameter × p + base.
OUTLIER_GAIN_PER_PARAMETER = 3
OUTLIER_BASE_GAIN = 100

# Histogram

MAX_HISTOGRAM_COLUMNS = 3
RELATIVE_BIN_WIDTH = 0.25  # in units of the smallest conditional standard deviation of its column
COMPONENT_RADIUS = 3.5  # standard deviations, within which the bins of a component are occupied
MIN_ROWS_PER_BIN = 8  # on average over the occupied bins
MAX_BIN_FRACTION = 0.5  # upper bound of the expected bins or the distinct values, relative to n
MAX_BINNING_VARIANCE_RATIO = 0.5  # tr(Σ⁻¹ width²/12), up to which Sheppard's correction is used
BINNING_VARIANCE_FACTOR = 2  # multiple of width²/12 that is added to the smallest valid variance
