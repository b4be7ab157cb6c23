"""From probabilities to a `Prediction`, in numpy. The `Recognizer` and the service both end here."""
