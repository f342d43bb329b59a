"""The empirically tuned constants of model selection, grouped by stage.

Gains are differences of log-likelihood in nats, summed over rows. "Flops" are multiply-adds. As
elsewhere, n is the row count, d the column count, k the component count and p a parameter count.
"""

# The models in the grid

MAX_OPEN_ENDED_K_COUNT = 100  # values of k that `k=None` tries at most
MAX_IMPLICIT_MODEL_ENTRIES = 2**22  # limit on a model's covariance entries if `covariance` is "all"
MIN_ROWS_PER_COMPONENT = 3  # With fewer, the closest pairs of rows determine a shared variance.
# The same for covariances that exist only by shrinkage. Smaller components reveal no correlation,
# so their means would replace the covariance of one correlated cluster.
MIN_ROWS_PER_SHRUNK_COMPONENT = 8
FOLD_COUNT = 5  # of cross-validation
MIN_ROWS_PER_FOLD = 2  # Below this, cross-validation is rejected.

# Scoring

MAX_DUPLICATED_ROWS = 50  # most frequent distinct rows that are tested for excess duplicates
DUPLICATE_NEIGHBORS_PER_COLUMN = 2  # times d: the neighbors whose frequencies that test compares
SOFT_COUNT_TOLERANCE = 0.5  # in rows, for comparing a sum of responsibilities with a row count
AICC_PARAMETER_FRACTION = 0.2  # parameters per data value above which the AICc correction applies
SIGNATURE_RESOLUTION = 16  # A partition signature quantizes each count to ⌊√(this × count)⌋.
MIN_REPORTED_GAIN = 1e-3  # A smaller gain is below the two decimals of a printed criterion.

# The effort for one model

# A model is competitive if its criterion is within margin + factor × √p of the best.
COMPETITIVE_MARGIN = 20
COMPETITIVE_MARGIN_FACTOR = 4
TIGHT_TOLERANCE_MARGIN = 10  # A model this close to the best criterion converges as in `fit`.
EXPENSIVE_STEP_FLOPS = 5e6  # of one iteration, above which only a competitive model is converged
MAX_EXTRA_SEARCH_STEP_FLOPS = 2e7  # of one iteration, for random moves and searches of runners-up
MAX_SEARCH_STEP_FLOPS = 1e8  # of one iteration, above which warm starts replace the global search
MIN_THREADED_FLOPS = 1e6  # of one iteration of all candidates, below which threads are slower
# The tolerance of a trial run grows from this value to p/8 over this many iterations, or over half
# as many for an expensive model.
TRIAL_TOLERANCE = 0.02
TRIAL_RELAXATION_ITERATIONS = 20.0
# The limit for an expensive model above `MAX_COMPLETE_K`. The runs at the next k continue its EM.
LARGE_K_TRIAL_ITERATIONS = 7

# Warm starts

LEADING_STRUCTURE_COUNT = 3  # best structures at each k, which also get a birth at the next k
MAX_ATTEMPT_COUNT = 3  # splits and births from the best structure with k − 1, if d is as large
MAX_FAILED_MOVES = 10  # consecutive random moves on a model whose optimum is not confirmed
MIN_WARM_START_GAIN = 4.0  # A smaller gain, estimated or observed, causes no further warm start.
MAX_REFINEMENT_ROUNDS = 4  # of global searches, and of the warm starts that follow each
BIRTH_PROPOSAL_COUNT = 24  # new components that are scored for one birth
BIRTH_EVALUATION_ROWS = 2000  # approximate limit on the rows on which proposals are scored
MAX_LOG_VOLUME_REDUCTION = 3.0  # of a proposal's covariance, relative to its parent's
SMALL_BIRTH_PENALTY = 50  # subtracted from the gain of a proposal with too few rows
MIN_BIRTH_GAIN_FRACTION = 0.15  # A birth is tried if its estimate exceeds this × the best gain.

# Stopping in k

MAX_COMPLETE_K = 9  # Up to this k, as in mclust, `k=None` fits every inexpensive model.
LOOKAHEAD = 4  # values of k that are fitted beyond the best one
COMPONENTS_PER_EXTRA_LOOKAHEAD = 10  # The lookahead increases by k // this.
MIN_PROBE_ROWS_PER_COMPONENT = 8  # n / this is the largest k that is probed.

# Without warm starts, k grows by this factor, until this many values are beyond the best one.
K_GROWTH_FACTOR = 1.5
WIDE_LOOKAHEAD = 2

# Screening on a sample of large data. "Stored rows" is d for full covariances, and 1 for diagonal.

MIN_SAMPLE_ROWS = 4000  # lower bound of the sample size
SCREENING_ROWS_PER_STORED_ROW = 150  # minimum sample rows per stored row of a covariance
MIN_SAMPLE_ROWS_PER_COMPONENT = 30  # minimum sample rows per component of the largest requested k
COMPONENT_ROWS_PER_STORED_ROW = 4  # minimum sample rows per component and stored row
CV_SAMPLE_FACTOR = 4  # multiplies the sample size for cross-validation, which uses only the sample
MIN_SCREENING_RATIO = 2  # A sample is drawn only if n exceeds its size by this factor.
MIN_SCREENING_FLOPS = 9e6  # of a pass at k = `MAX_COMPLETE_K`, below which no sample is drawn
EVALUATION_SAMPLE_FACTOR = 8  # rows that estimate a log-likelihood, per row of the sample
# A model is excluded if it loses more than `SIGNIFICANT_GAIN` + this × its omitted parameters.
UNDERFIT_LOSS_PER_PARAMETER = 2
FINISHED_STRUCTURE_COUNT = 3  # best structures that may converge, besides the most flexible
EXTRAPOLATION_STEPS = 5  # k increases while this × the last improvement would reach the best.

# The elbow

MIN_ELBOW_GAIN_RATIO = 2.0  # of a component's gain to every later gain, for k to be an elbow
