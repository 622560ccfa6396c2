#!/bin/bash
# Made the folders beside it, with the `fedtrain` command of release 0.1.0 (commit 0f8cc66).
# Each run is stored at round 4. `expected/` has what that release made of it by round 7.
set -euo pipefail
home=$(cd "$(dirname "$0")" && pwd)
mkdir /tmp/study && cd /tmp/study && cp "$home"/{mine.py,clinics.csv} . && mkdir expected

common=(--data=clinics.csv --client_column=site --label_column=outcome --drop_columns=id
  --client_batch_size=8 --clients_per_round=4 --total_rounds=4 --rounds_per_checkpoint=4)
store() {
  local name=$1 && shift
  fedtrain train "${common[@]}" --root_output_dir=stored --exp_name="$name" --seed=3 "$@"
  fedtrain predict "stored/$name" clinics.csv | head -n 21 > "expected/$name.predictions.csv" || true
  mkdir -p extended && cp -r "stored/$name" extended/
  fedtrain resume "extended/$name" --total_rounds=7
  cp -r "extended/$name/ckpt_000007" "expected/$name"
}

store adam --model=linear --server_optimizer=adam --server_learning_rate=0.2 \
  --server_adam_beta_2=0.95 --validation_fraction=0.2 --best_metric=loss --hooks=mine.py:BytesSent
store scaffold --model=linear --algorithm=scaffold --aggregator=robust --client_dropout_rate=0.2
store private --model=linear --dp_noise_multiplier=0.3 --quantization_bits=6 --algorithm=fedprox
store own_code --model=mine.py:normalised --algorithm=mine.py:Jitter --server_optimizer=nadam
store flars --model=linear --server_optimizer=flars --client_optimizer=adam
store alone --model=linear --baseline=alone
fedtrain sweep "${common[@]}" --root_output_dir=stored --model=linear --notensorboard \
  --grid=aggregator=mean,median --parallel=1
cp -r stored/adam . && fedtrain report adam && fedtrain export adam && rm adam/report/*.{pdf,png}
mkdir written && cp -r adam/{report.html,report,exports} written
cp -r stored expected written "$home"
rm -r /tmp/study
