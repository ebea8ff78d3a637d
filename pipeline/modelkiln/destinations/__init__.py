"""Publishing and pulling. `base` holds the contract; folder, hub, oci and s3 implement it."""
