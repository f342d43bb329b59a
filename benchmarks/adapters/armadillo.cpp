// Usage: armadillo FILE n d k ITERATIONS. Define REAL as float or double, and DIAGONAL as 0 or 1.
// Reads X, weights, means and covariances from FILE, and overwrites it with the elapsed seconds and
// the fitted weights, means and covariances. Prints a line for each iteration.
#include <armadillo>
#include <fstream>

template <class Array> void read_array(std::istream& file, Array& array) {
  file.read(reinterpret_cast<char*>(array.memptr()), array.n_elem * sizeof(REAL));
}

template <class Array> void write_array(std::ostream& file, const Array& array) {
  file.write(reinterpret_cast<const char*>(array.memptr()), array.n_elem * sizeof(REAL));
}

int main(int, char** argv) {
  const char* path = argv[1];
  const arma::uword n = atol(argv[2]);
  const arma::uword d = atol(argv[3]);
  const arma::uword k = atol(argv[4]);
  const arma::uword iteration_count = atol(argv[5]);
  arma::Mat<REAL> X(d, n), means(d, k);
  arma::Row<REAL> weights(k), seconds(1);
#if DIAGONAL
  arma::Mat<REAL> covariances(d, k);
  arma::gmm_priv::gmm_diag<REAL> model;
  const auto& fitted_covariances = model.dcovs;
#else
  arma::Cube<REAL> covariances(d, d, k);
  arma::gmm_priv::gmm_full<REAL> model;
  const auto& fitted_covariances = model.fcovs;
#endif
  std::ifstream input(path, std::ios::binary);
  read_array(input, X);
  read_array(input, weights);
  read_array(input, means);
  read_array(input, covariances);
  model.set_params(means, covariances, weights);

  arma::wall_clock timer;
  timer.tic();
  if (!model.learn(X, k, arma::eucl_dist, arma::keep_existing, 0, iteration_count, 0, true))
    return 1;
  seconds(0) = timer.toc();

  std::ofstream output(path, std::ios::binary);
  write_array(output, seconds);
  write_array(output, model.hefts);
  write_array(output, model.means);
  write_array(output, fitted_covariances);
}
