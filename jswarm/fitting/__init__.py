"""From a table or an image set to a scored model: defaults, metrics, estimators and studies."""
