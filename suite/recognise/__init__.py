"""Names the catalogued fault behind a failure, by experiments on the model that failed."""
