# A job for every merge request. It needs an image with borough, git, bash and curl, and two
# variables that unprotected branches may see:
#   KUBECONFIG      of type File, with a token of the account in reader.yaml
#   COMMENT_TOKEN   a project access token with the Reporter role and the scope api
preview:
  image: example.test/ci-with-borough
  rules:
  - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  script:
  - ./preview.sh "$CI_MERGE_REQUEST_DIFF_BASE_SHA" deploy -n team-a > preview.md
  after_script:
  - >-
    curl --fail --silent --show-error --output /dev/null
    --header "PRIVATE-TOKEN: $COMMENT_TOKEN" --data-urlencode body@preview.md
    "$CI_API_V4_URL/projects/$CI_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
