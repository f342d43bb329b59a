# Usage: Rscript mclust_select.R FILE n d k SECONDS
# Reads X from FILE, and runs mclustBIC for 1 to k components, repeatedly for up to SECONDS.
# Prints the minimum time, and then for each fitted model its name, k, log-likelihood and BIC.
suppressPackageStartupMessages(library(mclust))

arguments <- commandArgs(trailingOnly = TRUE)
n <- as.integer(arguments[2])
d <- as.integer(arguments[3])
k_values <- seq_len(as.integer(arguments[4]))
X <- t(matrix(readBin(arguments[1], "double", n * d), d, n))

invisible(mclustBIC(faithful, G = 1:2, verbose = FALSE)) # R loads functions on their first use.
durations <- c()
while (length(durations) < 7 && (length(durations) == 0 || sum(durations) < as.double(arguments[5]))) {
  start_time <- Sys.time()
  table <- mclustBIC(X, G = k_values, verbose = FALSE)
  durations <- c(durations, as.double(Sys.time() - start_time, units = "secs"))
}

cat(min(durations), "\n")
for (model in colnames(table)) for (k in k_values) if (!is.na(table[k, model])) {
  bic <- -table[k, model]
  cat(model, k, sprintf("%.6f", c((nMclustParams(model, d, k) * log(n) - bic) / 2, bic)), "\n")
}
