"""Place cells on a reference, summarise samples, and test between groups of samples."""
