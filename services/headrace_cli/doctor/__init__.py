"""`headrace doctor` gathers facts here. `headrace.observability.diagnosis` judges them."""
