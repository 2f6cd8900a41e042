"""The Trainer mixin, its trainers, and what they save and upload."""
