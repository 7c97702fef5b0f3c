#!/usr/bin/env bash
# What tools/new_case writes is red, and it refuses what it should.
set -euo pipefail
export AMPGUARD_CACHE="$TEST_TMPDIR/cache"
# The failures below are expected, and must stay out of the count by back end that tools/bazel prints.
unset BAZEL_TEST
set -x

if output=$(env -u XML_OUTPUT_FILE -u TEST_PREMATURE_EXIT_FILE tools/tests/fresh_case --gtest_filter='*/cpu'); then exit 1; fi
[[ $output == *"FAILED  ] family/fresh_case.what_should_hold/cpu"* && $output == *"on rank 1: the fixed arm is not written yet"* ]]
[[ $output == *"report: $(<tools/tests/awkward_url.txt)"* ]]

[[ $(env -u XML_OUTPUT_FILE tools/tests/fresh_case --row) == *"(../cases/family/fresh_case.cc)"* ]]

# Only the first shard can tell a filter that matches nothing from one that matches too little to share.
in_shard() {
  env -u XML_OUTPUT_FILE -u TEST_PREMATURE_EXIT_FILE GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX="$1" \
    tools/tests/fresh_case --gtest_fail_if_no_test_selected --gtest_filter="$2"
}
in_shard 1 '*/cpu'
if in_shard 0 misspelt; then exit 1; fi

tree=$TEST_TMPDIR/tree
mkdir -p "$tree"/{tools/env,cases/upstream,docs}
cp tools/new_case "$tree/tools"
cp tools/env/common.sh "$tree/tools/env"
touch "$tree/cases/upstream/BUILD"
cd "$tree/docs"
url=https://example.org/1
refused() {
  local message=$1 status=0
  shift
  output=$(../tools/new_case "$@" 2>&1) || status=$?
  [[ $status == 2 && $output == *"$message"* ]]
}

../tools/new_case family/first --report=$url
grep -qF $url ../cases/family/first.cc
echo "my work" >../cases/family/first.cc
refused "is taken" family/first --report $url
refused "is taken" other/first --report $url
for name in first a/b/c ../up Family/name family/9lives 'family/a b' family/name.cc family/ $'family/a\nb' family/é; do
  refused "is not FAMILY/NAME" "$name" --report $url
done
refused "unit test" family/my_test --report $url
refused "already means something" manual/name --report $url
refused "package of its own" upstream/name --report $url
for address in example.org javascript:1 'https://a b' $'https://a\nb'; do
  refused "not an http or https address" other/name --report "$address"
done
refused "usage" family/name
refused "needs a URL" family/name --report
refused "unknown option" family/name --report $url --force
for count in 1 two 2.5 -2 ""; do refused "--ranks needs a number" family/name --report $url --ranks "$count"; done
refused "--ranks needs a number" family/name --report $url --ranks
[[ $(<../cases/family/first.cc) == "my work" && $(find ../cases | wc -l) == 5 ]]

../tools/new_case family/second --witness --ranks=3 --report $url
[[ $(<../cases/family/second.cc) == *"Recipe::kModelled);"*"check.ranks = 3;"* ]]
[[ $(<../cases/family/second.py) == "# /// witness"*'@check("what_should_hold", ranks=3)'*"run.join()"* ]]
rm ../cases/family/second.cc
refused "is taken: cases/family/second.py" family/second --report $url

mkdir "../a team's"
../tools/new_case bugs/ticket --project "../a team's" --report 'ML-7 "inf"'
../tools/new_case bugs/unreported --project="../a team's"
../tools/new_case golden/model --project "../a team's" --golden
[[ $(<"../a team's/cases/bugs/ticket.cc") == *'.url = "ML-7 \"inf\""'* ]]
[[ $(<"../a team's/cases/golden/model.cc") == *add_golden_run* && ! -e ../cases/bugs ]]
refused "is taken" family/first --project "../a team's"
refused "needs a folder" bugs/other --project ../nowhere
refused "no witness and no ranks" golden/other --golden --ranks 2
