//! Pure routing policies: candidates in, a winner and every candidate's cost terms out.
