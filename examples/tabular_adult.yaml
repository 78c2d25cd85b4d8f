# UCI Adult: no header, "?" for missing values, and a test file whose labels end in a full stop.
seed_everything: 0
trainer:
  max_epochs: 5
data:
  data: adult.data
  val: adult.test
  column_names: [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship, race, sex,
                 capital_gain, capital_loss, hours_per_week, native_country, income]
  target: income
  missing: ["?"]
  label_map: {"<=50K.": "<=50K", ">50K.": ">50K"}
  batch_size: 256
