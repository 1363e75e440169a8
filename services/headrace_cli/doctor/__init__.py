"""`headrace doctor` gathers facts here. `headrace.diagnosis` judges them."""
