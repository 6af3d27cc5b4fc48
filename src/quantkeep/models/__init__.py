"""Module trees to records and back. Adapters supply what each library adds."""
