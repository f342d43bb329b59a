"""The equivalent of `mixtura fit INPUT -k K --output OUTPUT` with pandas and scikit-learn.

Usage: python -P scikit_learn_script.py INPUT K OUTPUT
"""

import sys

import pandas as pd
from sklearn.mixture import GaussianMixture

if __name__ == "__main__":
    input_path, k, output_path = sys.argv[1:]
    table = pd.read_csv(input_path)
    X = table.select_dtypes("float").to_numpy()
    model = GaussianMixture(int(k), random_state=0).fit(X)
    responsibilities = model.predict_proba(X)
    table["cluster"] = responsibilities.argmax(axis=1)
    table["probability"] = responsibilities.max(axis=1)
    table["log_density"] = model.score_samples(X)
    table.to_csv(output_path, index=False)
