"""scikit-learn estimators. They are imported lazily, because scikit-learn is slow to import."""
