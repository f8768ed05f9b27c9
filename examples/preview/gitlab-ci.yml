# A job for every merge request, which links the preview from it. It needs an image with borough, git
# and bash, and the variable KUBECONFIG, of type File, with a token of the account in reader.yaml.
# A token that can comment can write much else, so only a protected pipeline should post the file.
preview:
  image: example.test/ci-with-borough
  rules:
  - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  script:
  - ./preview.sh "$CI_MERGE_REQUEST_DIFF_BASE_SHA" deploy -n team-a > preview.md
  artifacts:
    when: always
    expose_as: preview
    paths: [preview.md]
