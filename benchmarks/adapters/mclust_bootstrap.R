# Usage: Rscript mclust_bootstrap.R FILE n d MODEL REPLICATES SECONDS
# Reads X and each row's component from FILE, fits from those, and runs MclustBootstrap, repeatedly
# for up to SECONDS. Prints the minimum time, and then the standard errors of the means.
suppressPackageStartupMessages(library(mclust))

arguments <- commandArgs(trailingOnly = TRUE)
n <- as.integer(arguments[2])
d <- as.integer(arguments[3])
values <- readBin(arguments[1], "double", n * d + n)
X <- t(matrix(values[seq_len(n * d)], d, n))
z <- unmap(values[n * d + seq_len(n)])

# Only Mclust constructs the object that MclustBootstrap takes, so its fit is overwritten.
fit <- Mclust(X, G = ncol(z), modelNames = arguments[4], verbose = FALSE)
converged <- me(X, arguments[4], z, control = emControl(tol = 1e-10))
fit[c("z", "parameters", "loglik")] <- converged[c("z", "parameters", "loglik")]

invisible(MclustBootstrap(fit, 3, verbose = FALSE)) # R loads functions on their first use.
durations <- c()
while (length(durations) < 7 && (length(durations) == 0 || sum(durations) < as.double(arguments[6]))) {
  start_time <- Sys.time()
  result <- MclustBootstrap(fit, as.integer(arguments[5]), type = "bs", verbose = FALSE)
  durations <- c(durations, as.double(Sys.time() - start_time, units = "secs"))
}
cat(min(durations), apply(result$mean, c(2, 3), sd), "\n")
