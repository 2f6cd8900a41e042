"""Images, volumes and masks, encoders, and the feature store."""
