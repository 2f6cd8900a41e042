# The paper's pipeline in miniature. The features and their preprocessing come from the store.
concepts: abdominal-ct
decoder: small
small_width: 64
projector: mlp

num_train_epochs: 10
learning_rate: 3.0e-3
logging_steps: 100
save_strategy: "no"
