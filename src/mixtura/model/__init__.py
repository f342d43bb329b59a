"""Parameters, sufficient statistics, covariance layouts and structures, and linear algebra."""
