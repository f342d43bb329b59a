# Usage: Rscript mclust_em.R FILE n d k MODEL ITERATIONS
# Reads X, weights, means and covariances from FILE, and runs EM. Prints the elapsed seconds, the
# iteration count, and the fitted weights, means and covariances.
suppressPackageStartupMessages(library(mclust))

arguments <- commandArgs(trailingOnly = TRUE)
path <- arguments[1]
n <- as.integer(arguments[2])
d <- as.integer(arguments[3])
k <- as.integer(arguments[4])
model <- arguments[5]
iteration_count <- as.integer(arguments[6])

input <- file(path, "rb")
X <- t(matrix(readBin(input, "double", n * d), d, n))
weights <- readBin(input, "double", k)
means <- matrix(readBin(input, "double", k * d), d, k)
sigma <- array(readBin(input, "double", k * d * d), c(d, d, k))
close(input)

# Each model reads the fields of its parameterization. Constrained models start spherical.
is_equal <- function(position) substr(model, position, position) == "E"
variances <- matrix(apply(sigma, 3, diag), d, k)
scale <- exp(colMeans(log(variances)))
initial <- list(pro = weights, mean = drop(means), variance = list(
  d = d, G = k,
  cholsigma = array(apply(sigma, 3, chol), c(d, d, k)),
  cholSigma = chol(sigma[, , 1]),
  sigmasq = if (is_equal(1)) scale[1] else scale,
  scale = if (is_equal(1)) scale[1] else scale,
  shape = if (is_equal(2)) variances[, 1] / scale[1] else sweep(variances, 2, scale, "/"),
  orientation = if (is_equal(3)) diag(d) else array(diag(d), c(d, d, k))
))

run_em <- function(X, max_iter) {
  m_step_tol <- emControl()$tol[2] # An iterative M-step would never reach a tolerance of 0.
  control <- emControl(tol = c(0, m_step_tol), itmax = max_iter)
  # Not em(), which in mclust 6.1 adds an M-step and drops the iteration count.
  responsibilities <- estep(X, model, parameters = initial)$z
  me(X, model, responsibilities, control = control)
}

invisible(run_em(head(X, k + 10 * d), 1)) # R loads functions on their first use.
start_time <- Sys.time()
fit <- run_em(X, iteration_count)
seconds <- as.double(Sys.time() - start_time, units = "secs")
if (attr(fit, "returnCode") < 0) stop(attr(fit, "WARNING"))

result <- fit$parameters
covariances <- if (d == 1) rep_len(result$variance$sigmasq, k) else result$variance$sigma
actual_count <- abs(attr(fit, "info")[[1]])
cat(sprintf("%.17g", c(seconds, actual_count, result$pro, result$mean, covariances)), "\n")
